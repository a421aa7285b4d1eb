// One tool call: its arguments, its approval, its sub-agent and its result.

import { approvalForm, objectIn, settlementForm } from "./asks.js";
import { badge, fill, h } from "./dom.js";
import { duration, plural, printable } from "./format.js";
import { code, drawOutput, fields, text, valueOf } from "./outputs.js";

const LIVE_CHARACTERS = 8000;
const LABELS = {
  ok: "done",
  unknown: "outcome unknown",
  rejected: "not run",
  paused: "needs approval",
  background: "in the background",
};

export class Call {
  constructor(name, written, isOpen = true) {
    this.isScript = name === "run_code";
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
    if (this.isScript && typeof object?.code === "string") {
      fill(this.gist, `a script of ${plural(object.code.trim().split("\n").length, "line")}`);
      return fill(this.arguments, code(object.code.trim(), "python"));
    }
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

  finish({ outcome, duration_ms: took, output, content, call_id: id }, reply) {
    const hasRun = outcome === "ok" || outcome === "error";
    this.show(outcome, hasRun ? took : null);
    for (const form of this.element.querySelectorAll(".ask")) form.remove();
    const settling = outcome === "unknown" && reply && settlementForm(id, reply);
    const draw = () => fill(this.result, hasRun ? drawOutput(output) : h("p.notice", content), settling);
    this.element.open ||= outcome === "unknown";
    if (this.element.open) draw();
    else this.element.addEventListener("toggle", draw, { once: true });
  }

  settle({ happened, by, result }) {
    const verdict = `${by || "A person"} found that it ${happened ? "took" : "did not take"} effect`;
    this.show("settled");
    this.result.querySelector("form")?.remove();
    this.result.append(h("p.decision", verdict), result === null ? "" : valueOf(result));
  }

  /** Show a wait of the workflow or the server behind this call. */
  hold(wait) {
    this.decisions.append(wait);
    this.element.open = true;
    this.goOn();
  }

  goOn() {
    if (!["running", "waiting"].includes(this.element.dataset.state)) return;
    this.show(this.decisions.querySelector(".wait[data-open]") ? "waiting" : "running");
  }

  /** Ask about this call, or about one of the sub-agent behind it. Returns what shows the decision. */
  ask(pending, isOwn, reply) {
    const form = approvalForm(pending, reply);
    if (isOwn) {
      this.showArguments(pending.arguments);
      this.arguments.replaceChildren(); // the form has them in full
    }
    if (reply) this.decisions.append(form);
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
      if (!this.decisions.querySelector(".ask")) this.show(isOwn ? "queued" : "running");
    };
  }
}
