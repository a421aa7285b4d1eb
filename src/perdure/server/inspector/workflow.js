// Starting a workflow, and what can be done to one that is under way.

import { action, h, showDialog } from "./dom.js";
import { isActive } from "./format.js";
import { schemaForm } from "./forms.js";

const ANY_SIGNAL = { properties: { name: { type: "string", maxLength: 100 }, value: {} }, required: ["name"] };

export function startForm({ description, parameters }, send) {
  const form = schemaForm({ properties: {}, ...parameters }, { name: "Arguments", verb: "Start", send });
  if (description) form.prepend(h("p.notice", description));
  return form;
}

/** Takes the composer's place. `workflow` is undefined if it is not served here. */
export class WorkflowBar {
  constructor(workflow, { send, signal, stop }) {
    const opening = (title, form) => () => {
      const dialog = showDialog(
        title,
        form((work) => work.then(() => dialog.close())),
      );
    };
    const signalling = opening("Send a signal", (closing) => {
      const send = ({ name, value = null }, key) => closing(signal(name, value, key));
      return [
        h("p.notice", "It is kept until the workflow receives it."),
        schemaForm(ANY_SIGNAL, { name: "Signal", verb: "Send", send }),
      ];
    });
    const starting = opening(`Run ${workflow?.name}`, (closing) =>
      startForm(workflow, (input, key) => closing(send(input, key))),
    );
    this.stop = h("button.danger", { id: "stop", onclick: action(stop) }, "Stop");
    this.start = h("button", { onclick: starting }, "New run…");
    this.isServed = workflow !== undefined;
    this.element = h("div.buttons.bar", this.stop, this.start, h("button", { onclick: signalling }, "Send a signal…"));
  }

  show({ status }) {
    this.stop.hidden = !isActive(status);
    this.start.hidden = isActive(status) || !this.isServed;
  }
}
