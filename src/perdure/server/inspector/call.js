// One tool call: its arguments, its approval, its sub-agent and its result.

import { action, badge, fill, h } from "./dom.js";
import { duration, parseJson, printable } from "./format.js";
import { drawOutput, fields, text } from "./outputs.js";

const LIVE_CHARACTERS = 8000;
const LABELS = { ok: "done", unknown: "outcome unknown", rejected: "not run", paused: "needs approval" };

export class Call {
  constructor(name, written, isOpen = true) {
    this.state = h("span.state");
    this.gist = h("span.gist");
    this.arguments = h("div.arguments");
    this.nested = h("div.nested");
    this.decisions = h("div.decisions");
    this.result = h("div.result");
    const summary = h("summary", h("span.name", printable(name)), this.gist, this.state);
    this.element = h(
      "details.call",
      { open: isOpen },
      summary,
      this.arguments,
      this.nested,
      this.decisions,
      this.result,
    );
    this.showArguments(written);
    this.show("queued");
  }

  show(state, took) {
    this.element.dataset.state = state;
    fill(this.state, took != null && h("span.took", duration(took)), badge(state, LABELS[state]));
  }

  showArguments(given) {
    const object = typeof given === "string" ? objectIn(given) : given;
    const pair = ([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
    const gist = printable(object ? Object.entries(object).map(pair).join(", ") : given);
    const isAllInGist = gist.length <= 48 && !gist.includes("\n");
    fill(this.gist, gist.slice(0, 200));
    fill(this.arguments, !isAllInGist && (object ? fields(object) : text(given)));
  }

  start(started) {
    this.showArguments(started.arguments);
    this.show("running");
  }

  addOutput(more) {
    this.live = ((this.live ?? "") + more).slice(-LIVE_CHARACTERS);
    const shown = fill(this.result, text(this.live)).firstChild;
    shown.scrollTop = shown.scrollHeight;
  }

  finish({ outcome, duration_ms: took, output, content }) {
    const hasRun = outcome === "ok" || outcome === "error";
    this.show(outcome, hasRun ? took : null);
    for (const form of this.element.querySelectorAll(".approval")) form.remove();
    const draw = () => fill(this.result, hasRun ? drawOutput(output) : h("p.notice", content));
    this.element.open ||= outcome === "unknown";
    if (this.element.open) draw();
    else this.element.addEventListener("toggle", draw, { once: true });
  }

  /** Ask about this call, or about one of the sub-agent behind it. Returns what shows the decision. */
  ask(pending, isOwn, decide) {
    const form = approvalForm(pending, decide);
    if (isOwn) {
      this.showArguments(pending.arguments);
      this.arguments.replaceChildren(); // the form has them in full
    }
    if (decide) this.decisions.append(form);
    this.element.open = true;
    this.show("paused");
    return ({ approved, by, reason, arguments: changed }) => {
      const verdict = `${approved ? "Approved" : "Denied"}${changed ? " with changes" : ""}${by && ` by ${by}`}`;
      const line = h(
        "p.decision",
        { "data-approved": String(approved), tabindex: -1 },
        verdict,
        reason && `: ${reason}`,
      );
      const hadFocus = form.contains(document.activeElement);
      form.replaceWith(line);
      if (hadFocus) line.focus({ preventScroll: true });
      if (isOwn) this.showArguments(changed ?? pending.arguments);
      if (!this.decisions.querySelector(".approval")) this.show(isOwn ? "queued" : "running");
    };
  }
}

function objectIn(written) {
  try {
    const value = parseJson(written || "{}");
    return value?.constructor === Object ? value : null;
  } catch {
    return null;
  }
}

function approvalForm(call, decide) {
  const shown = h("div", fields(call.arguments));
  const editor = h("textarea", { "aria-label": "Arguments, as JSON", rows: 6, spellcheck: "false" });
  const reason = h("input", { "aria-label": "Reason for denying", placeholder: "Reason, if you deny" });
  const original = JSON.stringify(call.arguments, null, 2);
  editor.value = original;

  const approve = action(() => {
    const changed = editor.value === original ? null : objectIn(editor.value);
    if (editor.value !== original && !changed) throw new Error("The arguments must be a JSON object.");
    return decide(call.id, "approve", { arguments: changed });
  });
  const deny = action(() => decide(call.id, "deny", { reason: reason.value }));
  const edit = (event) => {
    event.target.remove();
    fill(shown, editor);
    editor.focus();
  };
  reason.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && deny());

  return h(
    "div.approval",
    { role: "group", "aria-label": `Approval of ${call.name}`, "data-repeat": call.is_repeat === true },
    h("p", h("strong", printable(call.agent)), " asks to run ", h("strong", printable(call.name))),
    call.reason && h("p.notice", call.reason),
    shown,
    h(
      "div.buttons",
      h("button.primary", { onclick: approve }, "Approve"),
      h("button", { onclick: deny }, "Deny"),
      reason,
      h("button.quiet", { onclick: edit }, "Edit arguments"),
    ),
  );
}
