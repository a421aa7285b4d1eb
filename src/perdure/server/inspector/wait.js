// One wait: a question, a signal, a timer, or a call that a front end runs.

import { answerForm, signalForm } from "./asks.js";
import { badge, fill, h, timeLeft } from "./dom.js";
import { duration, moment, printable } from "./format.js";
import { valueOf } from "./outputs.js";

const KINDS = { question: "Question", signal: "Signal", timer: "Timer", tool: "Front end" };
const ENDINGS = { answered: "answered", signalled: "received", expired: "timed out", cancelled: "cancelled" };

export class Wait {
  #state = h("span.state");
  #body = h("div");

  /** Without `reply` it can only be read. */
  constructor({ wait_id: id, kind, name, schema, deadline }, at, reply) {
    Object.assign(this, { kind, at, deadline });
    this.label = kind === "timer" && deadline !== null ? `Sleep for ${duration(Math.max(0, deadline - at))}` : name;
    const title = h(
      "span.title",
      { dir: "auto", title: deadline && `Until ${moment(deadline)}` },
      printable(this.label),
    );
    this.element = h(
      "div.wait",
      { "data-open": true },
      h("header", h("span.kind", KINDS[kind]), title, this.#state),
      this.#body,
    );
    this.#show(kind === "question" ? "paused" : "waiting", kind === "question" ? "needs an answer" : "waiting");
    if (deadline !== null) this.#state.prepend(timeLeft(deadline));
    if (reply && kind === "question") fill(this.#body, answerForm({ id, name, schema }, reply));
    if (reply && kind === "signal") {
      fill(this.#body, h("details.note", h("summary", "Send it from here"), signalForm({ name, schema }, reply)));
    }
  }

  /** Returns the state in which it has ended. */
  end({ outcome, value, by }, at) {
    const isUp = this.kind === "timer" && outcome === "expired";
    const hasValue = outcome === "answered" || outcome === "signalled";
    const hadFocus = this.element.contains(document.activeElement);
    const label = isUp ? "done" : `${ENDINGS[outcome]}${outcome === "answered" && by ? ` by ${by}` : ""}`;
    this.#show(hasValue || isUp ? "ok" : outcome, label);
    this.#state.prepend(h("span.took", duration(Math.max(0, at - this.at))));
    fill(this.#body, hasValue && value !== null && valueOf(value));
    delete this.element.dataset.open;
    if (hadFocus) Object.assign(this.element, { tabIndex: -1 }).focus({ preventScroll: true });
    return this.element.dataset.state;
  }

  #show(state, label) {
    this.element.dataset.state = state;
    fill(this.#state, badge(state, label));
  }
}
