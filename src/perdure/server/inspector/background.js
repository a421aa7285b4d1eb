// The calls that go on in the background, with what each waits for. Their own cards may be far up the transcript.

import { approvalForm } from "./asks.js";
import { action, badge, fill, h, hasChanged } from "./dom.js";
import { ago, printable } from "./format.js";
import { Wait } from "./wait.js";

export class BackgroundTray {
  #rows = new Map();
  element = h("ul.tray", { "aria-label": "In the background" });

  /** `actions` has `reply`, `cancel` and `show`. */
  constructor(actions) {
    this.actions = actions;
  }

  draw(tasks) {
    for (const [id, row] of this.#rows) {
      if (tasks.some((task) => task.id === id)) continue;
      row.element.remove();
      this.#rows.delete(id);
    }
    for (const task of tasks) {
      const { state, asks } = this.#rows.get(task.id) ?? this.#addRow(task);
      const since = `started ${ago(Date.parse(task.started_at))}`;
      if (hasChanged(state, [task.status, since])) fill(state, h("span.took", since), badge(task.status));
      if (hasChanged(asks, [task.pending, task.waits])) fill(asks, this.#asks(task));
    }
  }

  #addRow({ id, name }) {
    const [state, asks] = [h("span.state"), h("div")];
    const show = h("button.quiet", { onclick: () => this.actions.show(id) }, "Show");
    const cancel = h("button.quiet", { onclick: action(() => this.actions.cancel(id)) }, "Cancel");
    const title = h("span.name", h("code", printable(name)), " in the background");
    const element = h("li", h("header", title, state, show, cancel), asks);
    this.element.append(element);
    return this.#rows.set(id, { element, state, asks }).get(id);
  }

  #asks({ pending, waits }) {
    const card = ({ id, raised_at: at, expires_at: until, ...wait }) =>
      new Wait({ ...wait, wait_id: id, deadline: until && Date.parse(until) }, Date.parse(at), this.actions.reply);
    return [pending.map((call) => approvalForm(call, this.actions.reply)), waits.map((wait) => card(wait).element)];
  }
}
