// What a person is asked: to approve a call, to answer, to signal, or to say what became of a call.

import { post, sessionPath } from "./api.js";
import { action, fill, h, timeLeft } from "./dom.js";
import { jsonOrText, parseJson, printable } from "./format.js";
import { schemaForm, submitted } from "./forms.js";
import { fields } from "./outputs.js";

/** What can be given to one session. `then` is told in a word what was done. */
export function replies(id, then) {
  const give = (word, steps, body, key) => post(sessionPath(id, ...steps), body, key).then(() => then(word));
  return {
    approve: (call, body) => give("approved", ["calls", call, "approve"], body),
    deny: (call, body) => give("denied", ["calls", call, "deny"], body),
    answer: (wait, value) => give("answered", ["waits", wait, "answer"], { value }),
    signal: (name, value, key) => give("signalled", ["signals"], { name, value }, key),
    settle: (call, body) => give("settled", ["calls", call, "settle"], body),
  };
}

export function objectIn(written) {
  try {
    const value = parseJson(written || "{}");
    return value?.constructor === Object ? value : null;
  } catch {
    return null;
  }
}

export function approvalForm(call, reply) {
  const shown = h("div", fields(call.arguments));
  const editor = h("textarea", { "aria-label": "Arguments, as JSON", rows: 6, spellcheck: "false" });
  const reason = h("input", { "aria-label": "Reason for denying", placeholder: "Reason, if you deny" });
  const original = JSON.stringify(call.arguments, null, 2);
  editor.value = original;

  const approve = action((event) => {
    if (event.detail > 1) return; // by a double click's second half, another call may be in this place
    const changed = editor.value === original ? null : objectIn(editor.value);
    if (editor.value !== original && !changed) throw new Error("The arguments must be a JSON object.");
    return reply.approve(call.id, { arguments: changed });
  });
  const deny = action(() => reply.deny(call.id, { reason: reason.value }));
  const edit = (event) => {
    event.target.remove();
    fill(shown, editor);
    editor.focus();
  };
  reason.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && deny());

  return h(
    "div.approval.ask",
    { role: "group", "aria-label": `Approval of ${call.name}`, "data-repeat": call.is_repeat === true },
    h(
      "p.lead",
      h("span", h("strong", printable(call.agent)), " asks to run ", h("strong", printable(call.name))),
      call.expires_at && timeLeft(Date.parse(call.expires_at)),
    ),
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

export function answerForm({ id, name, schema }, reply) {
  const form = schemaForm(schema, { name: "Your answer", verb: "Answer", send: (value) => reply.answer(id, value) });
  return h("div.ask", { role: "group", "aria-label": name }, form);
}

export function signalForm({ name, schema }, reply) {
  const send = (value, key) => reply.signal(name, value, key);
  return schemaForm(schema, { name: "Value", verb: "Send the signal", send });
}

export function settlementForm(callId, reply) {
  const found = h("input", { "aria-label": "What it returned", placeholder: "What it returned, as JSON or text" });
  found.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault()); // it would choose
  return submitted(
    (button) =>
      reply.settle(callId, { happened: button.value === "yes", result: found.value ? jsonOrText(found.value) : null }),
    h("p.notice", "Look in the system that it acts on, and record what you find."),
    h("div.buttons", h("button", { value: "yes" }, "It took effect"), h("button", "It did not"), found),
  );
}
