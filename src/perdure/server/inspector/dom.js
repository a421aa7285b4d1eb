// Building the page. Strings only ever become text nodes, and the page's policy forbids parsing HTML at all.

export const byId = (id) => document.getElementById(id);

/** h("button.primary", {onclick}, "Send") */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function build(element, classes, rest) {
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replace an element's children. Lists are flattened, and null, false and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** Whether `value` differs from the last one given for this element, which then needs drawing again. */
export function hasChanged(element, value) {
  const [before, now] = [drawn.get(element), JSON.stringify(value)];
  drawn.set(element, now);
  return before !== now;
}
const drawn = new WeakMap();

/** Calls made while `work` is under way are answered by one more run of it. */
export function coalesced(work) {
  let running = null;
  let again = false;
  return () => {
    again = true;
    running ??= (async () => {
      try {
        while (again) {
          again = false;
          await work();
        }
      } finally {
        running = null;
      }
    })();
    return running;
  };
}

export function reveal(element) {
  if (!element) return;
  for (let open = element; open; open = open.parentElement) if (open.tagName === "DETAILS") open.open = true;
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "center" });
}

let toastTimer;
export function toast(message) {
  byId("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), 8000);
}

/** An event handler that shows its error, and that a double click does not run twice. */
export function action(work) {
  let isBusy = false;
  return async (...args) => {
    if (isBusy) return;
    isBusy = true;
    try {
      await work(...args);
    } catch (error) {
      toast(error.message);
    } finally {
      isBusy = false;
    }
  };
}

export const badge = (state, label = state) => h("span.badge", { "data-state": state }, label);
