// The box in which a person writes to an agent.

import { newKey } from "./api.js";
import { action, h } from "./dom.js";
import { isActive } from "./format.js";

const drafts = new Map(); // by session, so that looking at another loses nothing

export class Composer {
  #key = newKey(); // the same until the text changes, so that sending again after an error cannot send twice

  /** `actions` has `send`, and for a session that exists `steer` and `stop`. */
  constructor(id, actions) {
    const submit = action(async (how) => {
      const written = this.field.value;
      if (!written.trim()) return this.field.focus();
      await how(written, this.#key);
      if (this.field.value === written) this.field.value = "";
      remember();
    });
    const remember = () => {
      this.#key = newKey();
      drafts.set(id, this.field.value);
    };
    const onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      const wantsSteering = event.ctrlKey || event.metaKey || this.send.hidden;
      submit(wantsSteering && !this.steer.hidden ? actions.steer : actions.send);
    };
    this.field = h("textarea", { id: "message", rows: 1, "aria-label": "Message", onkeydown, oninput: remember });
    this.field.value = drafts.get(id) ?? "";
    this.stop = h("button.danger", { id: "stop", hidden: true, onclick: action(() => actions.stop()) }, "Stop");
    this.steer = h("button", { hidden: true, onclick: () => submit(actions.steer) }, "Steer");
    this.send = h("button.primary", { onclick: () => submit(actions.send) }, "Send");
    this.element = h("div.composer", this.field, h("div.buttons", this.stop, this.steer, this.send));
  }

  show({ agent, status }, isServed) {
    const isUnderWay = isActive(status);
    if (!isUnderWay && [this.stop, this.steer].includes(document.activeElement)) this.field.focus();
    this.stop.hidden = this.steer.hidden = !isUnderWay;
    this.send.hidden = !isServed;
    this.send.textContent = isUnderWay ? "Queue" : "Send";
    this.field.disabled = !(isServed || isUnderWay);
    if (isUnderWay) this.field.placeholder = isServed ? "Steer this run, or queue a message" : "Steer this run";
    else this.field.placeholder = isServed ? `Message ${agent}` : "Nothing can be sent: its agent is not served here";
  }
}
