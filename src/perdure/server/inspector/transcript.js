// A session's events as a conversation. A sub-agent's is another of these, inside its call.

import { listSessions, readEvents } from "./api.js";
import { Call } from "./call.js";
import { action, coalesced, fill, h } from "./dom.js";
import { count, duration, moment, plural } from "./format.js";
import { code, fields, media, prose, text } from "./outputs.js";

const RECENT = 200; // entries. The calls of older ones start folded, and their results are drawn when opened.
const STRATEGIES = { shorten: "old results shortened", summarise: "summarised", hook: "by a hook" };

export class Transcript {
  element = h("div.transcript");
  seq = 0; // of the last stored event
  turns = []; // for the plot
  compactions = [];
  spans = []; // for the timeline
  #calls = new Map();
  #running = new Map();
  #asked = new Map();
  #children = new Map();
  #reply = null; // the one that is being streamed

  /** `actions` has `decide` and `fork`. A sub-agent's transcript has neither. */
  constructor({ id, entries = 0 }, actions = {}) {
    this.id = id;
    this.recentFrom = entries - RECENT;
    this.actions = actions;
  }

  apply(event) {
    if (event.seq !== null) {
      if (event.seq > this.seq + 1) this.catchUp().catch(() => {}); // a sub-agent that began before we looked
      if (event.seq !== this.seq + 1) return;
      this.seq = event.seq;
    }
    const isBuiltIn = Object.hasOwn(this.#handlers, event.event_type);
    try {
      if (isBuiltIn) this.#handlers[event.event_type](event.data, event);
    } catch (error) {
      console.warn("An event cannot be drawn", event, error); // a tool may emit anything under any name
    }
  }

  catchUp = coalesced(() =>
    readEvents(this.id, { after: this.seq, follow: false }, (events) => events.forEach((event) => this.apply(event))),
  );

  /** Bring in the journals of sub-agents, which the session's own stored events do not hold. */
  async loadChildren(signal) {
    if (!this.#calls.size) return;
    for (const { id, agent, entries } of (await listSessions({ parent: this.id })).sessions) {
      const child = this.#child(id.slice(this.id.length + 1), id, agent, entries);
      if (!child || signal.aborted || (child.loadedAt === entries && !child.#running.size)) continue;
      if (child.seq < entries) await child.catchUp();
      await child.loadChildren(signal);
      child.loadedAt = entries;
    }
  }

  /** After a reconnection the server sends the reply so far again. */
  dropUnfinishedReply() {
    this.#reply?.element.remove();
    this.#reply = null;
  }

  #handlers = {
    run_started: ({ message }, event) => this.#said("user", this.actions.fork ? "User" : "Task", message, event),
    steered: ({ message }, event) => this.#said("user", "Steering", message, event),
    answer_rejected: ({ message }) => this.#note("The answer was sent back", parts(message)),
    handed_off: ({ source, target, call_id: id }) =>
      this.#note(id ? `${source} handed the conversation to ${target}` : `The conversation is with ${target}`),
    input_checked: ({ message }) => message && this.#note("A guard changed the message", parts(message)),
    input_denied: ({ guard, reason }) => this.#note(`The guard ${guard} denied a message`, text(reason)),
    answer_denied: ({ guard, reason }) => this.#note(`The guard ${guard} denied the answer`, text(reason)),
    tools_changed: ({ withheld }) => this.#note(`Tools withheld: ${withheld.join(", ") || "none"}`),
    instructions_changed: (data) => this.#note("Instructions", text(data.text)),
    values_changed: ({ values, removed }) =>
      this.#note("Values changed", fields(values), removed.length > 0 && fields({ removed })),
    edited: (edit, event) => this.#edited(edit, event),
    model_started: (_, event) => {
      this.dropUnfinishedReply();
      this.#streaming(event);
    },
    reasoning_delta: (delta, event) => this.#streaming(event).reasoning.append(delta.text),
    text_delta: (delta, event) => this.#streaming(event).words.append(delta.text),
    model_retry: ({ error, attempt, delay }) =>
      this.#note(`Attempt ${attempt} failed; trying again in ${duration(delay * 1000)}`, text(error)),
    model_replied: (reply, event) => this.#replied(reply, event),
    tool_started: (started, event) => {
      const call = this.#call(started);
      call.start(started);
      if (this.#running.has(started.call_id)) return; // started again, after a crash or a pause
      const span = { kind: "tool", label: started.name, start: event.timestamp_ms, end: null, element: call.element };
      this.spans.push(span);
      this.#running.set(started.call_id, span);
    },
    tool_output: (output) => this.#calls.get(output.call_id)?.addOutput(output.text),
    tool_finished: (result, { timestamp_ms: end }) => {
      this.#call(result).finish(result);
      const span = this.#running.get(result.call_id) ?? {};
      Object.assign(span, { start: end - result.duration_ms, end, outcome: result.outcome });
      this.#running.delete(result.call_id);
    },
    approval_requested: ({ call, via }) => {
      const card = this.#call({ call_id: via ?? call.id, name: call.name });
      this.#asked.set(call.id, card.ask(call, !via, this.actions.decide));
    },
    approval_decided: (decision) => this.#asked.get(decision.call_id)?.(decision),
    subagent_event: ({ call_id: callId, session_id: id, event }) => this.#child(callId, id, event.source)?.apply(event),
    context_overflowed: ({ projected_tokens: tokens }) =>
      this.#note(`The provider refused a request of about ${count(tokens)} tokens as too long`),
    compacted: ({ tokens_before: before, tokens_after: after, strategy, messages }) => {
      const label = `Compacted from ${count(before)} to ${count(after)} tokens: ${STRATEGIES[strategy] ?? strategy}`;
      this.compactions.push({ afterTurn: this.turns.length, label });
      this.#note(label, ...messages.filter((message) => message.parts).map(parts));
    },
    run_ended: ({ status, error, answer }) => {
      this.dropUnfinishedReply();
      if (answer !== null) this.#add(h("section.message.agent", h("header", h("b", "Answer")), code(answer, "json")));
      if (status === "interrupted") this.#note("Interrupted");
      if (status === "failed") this.#add(h("div.error.failure", h("strong", "The run failed"), text(error ?? "")));
    },
  };

  #add(element) {
    this.dropUnfinishedReply();
    if (this.seq <= this.recentFrom) element.classList.add("old");
    this.element.append(element);
    return element;
  }

  #note(label, ...details) {
    const hasDetails = details.flat(Infinity).some(Boolean);
    this.#add(hasDetails ? h("details.note", h("summary", label), h("div", details)) : h("p.note", label));
  }

  #said(side, who, message, event, ...more) {
    const header = h("header", h("b", { title: moment(event.timestamp_ms) }, who), more);
    return this.#add(h(`section.message.${side}`, header, parts(message)));
  }

  #streaming(event) {
    if (!this.#reply) {
      const [reasoning, words] = [h("p.prose.reasoning"), h("p.prose.streaming", { dir: "auto" })];
      const element = this.#add(h("section.message.agent", h("header", h("b", event.source)), reasoning, words));
      this.#reply = { element, reasoning, words };
    }
    return this.#reply;
  }

  #replied(reply, event) {
    const { input_tokens: read = 0, output_tokens: written = 0, model = "model" } = reply.usage;
    const turn = this.turns.length + 1;
    const facts = [
      `turn ${turn}`,
      duration(reply.duration_ms),
      read + written > 0 && `${count(read)} in, ${count(written)} out`,
    ];
    facts.push({ Length: "cut off at the output limit", Aborted: "stopped" }[reply.stop_reason]);
    const onclick = action(() => this.actions.fork(turn));
    const fork =
      this.actions.fork && h("button.quiet.fork", { onclick, "aria-label": `Fork from turn ${turn}` }, "Fork");
    const about = h("span", { title: model }, facts.filter(Boolean).join(" · "));
    const element = this.#said("agent", event.source, reply.message, event, about, fork);
    for (const part of reply.message.parts.filter((one) => one.type === "tool_call")) {
      this.#calls.set(part.id, new Call(part.name, part.arguments ?? "{}", this.seq > this.recentFrom));
      element.append(this.#calls.get(part.id).element);
    }
    this.turns.push({ reported: read || null, estimated: reply.projected_tokens, window: reply.context_window });
    const end = event.timestamp_ms;
    this.spans.push({ kind: "model", label: `turn ${turn}`, start: end - reply.duration_ms, end, element });
  }

  #edited({ messages, replaces_through: through, counters, clears_error: _, ...settings }, event) {
    const changed = Object.entries(settings).filter(([, value]) => value !== null);
    if (changed.length) this.#note("Settings changed", fields(Object.fromEntries(changed)));
    if (through !== null) this.#note(`History rewritten to ${plural(messages.length, "message")}`);
    for (const message of messages.filter((one) => one.parts)) {
      const who = { user: "User", assistant: event.source, tool: "Tool" }[message.role];
      const element = this.#said(
        message.role === "user" ? "user" : "agent",
        who,
        message,
        event,
        h("span", "given as history"),
      );
      for (const part of message.parts)
        if (part.type === "tool_call") element.append(code(`${part.name}(${part.arguments ?? ""})`));
    }
  }

  /** A step of a workflow has a call with no reply before it. */
  #call({ call_id: id, name }) {
    if (!this.#calls.has(id)) this.#add(this.#calls.set(id, new Call(name, {})).get(id).element);
    return this.#calls.get(id);
  }

  #child(callId, id, agent, entries) {
    if (!this.#children.has(id) && this.#calls.has(callId)) {
      this.#children.set(id, new Transcript({ id, entries }));
      const link = h("a", { href: `#${encodeURIComponent(id)}` }, "Open");
      fill(this.#calls.get(callId).nested, h("p.caption", `Sub-agent ${agent} `, link), this.#children.get(id).element);
    }
    return this.#children.get(id);
  }
}

function parts(message) {
  return message.parts.map((part) => {
    if (part.type === "text") return prose(part.text);
    if (part.type === "media") return media(part);
    if (part.type === "tool_result") return text(part.content);
    const isReasoning = part.type === "reasoning" && part.text.trim();
    return isReasoning && h("details.note", h("summary", "Reasoning"), h("p.prose.reasoning", part.text.trim()));
  });
}
