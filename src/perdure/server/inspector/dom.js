// Building the page. Strings only ever become text nodes, and the page's policy forbids parsing HTML at all.

import { duration, moment } from "./format.js";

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

const title = { count: "", subject: "" };
export function setTitle(change) {
  const { count, subject } = Object.assign(title, change);
  document.title = `${count && `(${count}) `}${subject && `${subject} · `}perdure`;
}

/** A time that counts down by itself. */
export const timeLeft = (until) => h("time.left", { "data-until": until, title: moment(until) }, left(until));
const left = (until) =>
  until > Date.now() ? `${duration(Math.ceil((until - Date.now()) / 1000) * 1000).replace(".0", "")} left` : "due";
setInterval(() => {
  for (const time of document.getElementsByClassName("left")) time.textContent = left(Number(time.dataset.until));
}, 1000);

export function page(name, controls, ...content) {
  const header = h("header", h("a.back", { href: "#" }, "Sessions"), h("h1", name), h("div.buttons", controls));
  return h("div.page", header, h("div.scrolls", h("div.content", content)));
}

export const select = (label, choices, usual) =>
  h(
    "select",
    { "aria-label": label },
    choices.map(([value, words]) => new Option(words, value, false, String(value) === usual)),
  );

/** Figures, each with a label and perhaps a remark. */
export const tiles = (figures) =>
  h(
    "dl.tiles",
    figures.map(([label, figure, remark]) => h("div", h("dt", label), h("dd", figure), remark && h("dd.hint", remark))),
  );

/** A table whose columns are numbers from `firstNumeric` on. */
export function grid(headers, rows, firstNumeric = Infinity) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell, at) => h(at < firstNumeric ? tag : `${tag}.numeric`, cell)),
    );
  return h(
    "table.grid",
    h("thead", row("th", headers)),
    h(
      "tbody",
      rows.map((cells) => row("td", cells)),
    ),
  );
}

export function showDialog(name, ...content) {
  const close = h("button.quiet", { onclick: () => dialog.close() }, "Close");
  const attributes = { "aria-label": name, closedby: "any", onclose: () => dialog.remove() };
  const dialog = h("dialog.sheet", attributes, h("header", h("h2", name), close), h("div", content));
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input, textarea")?.focus();
  return dialog;
}
