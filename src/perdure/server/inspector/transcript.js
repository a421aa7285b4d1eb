// A session's events as a conversation. A sub-agent's is another of these, inside its call.

import { get, list, readEvents, sessionPath } from "./api.js";
import { objectIn } from "./asks.js";
import { Call } from "./call.js";
import { action, badge, coalesced, fill, h, reveal } from "./dom.js";
import { cost, count, duration, moment, parseJson, plural, printable } from "./format.js";
import { prose, StreamedProse } from "./markdown.js";
import { code, fields, media, text, valueOf } from "./outputs.js";
import { showRequest } from "./request.js";
import { sessionLink } from "./routes.js";
import { Wait } from "./wait.js";

const RECENT = 200; // entries. The calls of older ones start folded, and their results are drawn when opened.
const STRATEGIES = { shorten: "old results shortened", summarise: "summarised", hook: "by a hook" };

export class Transcript {
  element = h("div.transcript");
  seq = 0; // of the last stored event
  turns = []; // for the plot
  compactions = [];
  spans = []; // for the timeline
  isWorkflow = false; // of the latest run
  isDenied = false; // a guard has denied its prompt, so it cannot be tried again
  #promptSeq = 0;
  places = new Map(); // what shows each stored event, by its number, and each run, by "run:" and its id
  #unpriced = new Map(); // where each reply's cost goes, by its number
  holder = null; // the agent that the conversation has been handed to
  #background = new Set();
  #waits = new Map();
  #calls = new Map();
  #running = new Map();
  #asked = new Map();
  #children = new Map();
  #reply = null; // the one that is being streamed

  /** `actions` has `reply` and `fork`. A sub-agent's transcript has neither. */
  constructor({ id, entries = 0, forked_from: origin = null, created_ms: createdAt }, actions = {}, isNested = false) {
    Object.assign(this, { id, origin, createdAt });
    this.recentFrom = entries - RECENT;
    this.actions = actions;
    this.isNested = isNested;
  }

  apply(event) {
    if (event.seq !== null) {
      if (event.seq > this.seq + 1) this.catchUp().catch(() => {}); // a sub-agent that began before we looked
      if (event.seq !== this.seq + 1) return;
      if (event.timestamp_ms > this.createdAt) this.markFork();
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
    for (const { id, agent, entries } of (await list("sessions", { parent: this.id })).items) {
      const child = this.#child(id.slice(this.id.length + 1).replace(/^background:/, ""), id, agent, entries);
      if (!child?.element.parentElement.parentElement.open) continue; // an old call's is read when it is opened
      if (signal.aborted || (child.loadedAt === entries && !child.#running.size)) continue;
      if (child.seq < entries) await child.catchUp();
      await Promise.all([child.loadCosts(), child.loadChildren(signal)]);
      child.loadedAt = entries;
    }
  }

  /** Prices are looked up by the server, and are not in the events. */
  async loadCosts() {
    const [first] = this.#unpriced.keys();
    if (!first) return;
    const costs = await get(`inspector/${sessionPath(this.id, "costs")}`, { after: first - 1 });
    for (const [seq, dollars] of Object.entries(costs)) {
      if (dollars) this.#unpriced.get(Number(seq))?.append(` · ${cost(dollars)}`);
      this.#unpriced.delete(Number(seq));
    }
  }

  elementOf(callId) {
    return this.#calls.get(callId)?.element;
  }

  /** Show where the past that a fork has inherited ends. */
  markFork() {
    if (!this.origin) return;
    this.element.append(
      h("p.note", h("span", "Forked here from ", sessionLink(this.origin, { at: this.turns.at(-1)?.seq ?? 1 }))),
    );
    this.origin = null;
  }

  /** After a reconnection the server sends the reply so far again. */
  dropUnfinishedReply() {
    this.#reply?.element.remove();
    this.#reply = null;
  }

  #handlers = {
    run_started: (run, event) => this.#started(run, event),
    run_resumed: ({ after_crash: afterCrash }) => afterCrash && this.#note("Recovered after its process stopped"),
    steered: ({ message }, event) => this.#said("user", "Steering", message, event),
    answer_rejected: ({ message }) => this.#note("The answer was sent back", parts(message)),
    handed_off: ({ source, target, call_id: id, messages }) => {
      this.holder = target;
      const kept = messages ? `, with ${plural(messages.length, "message")} kept` : "";
      const words = h("span", h("b", source), " handed the conversation to ", h("b", target), kept);
      if (id) this.#add(h("p.note.handoff", words));
    },
    background_started: (started, event) => {
      this.#background.add(started.call_id);
      this.#handlers.tool_started(started, event);
      this.#call(started).show("background");
    },
    background_finished: (result, event) => {
      const { element } = this.#call(result);
      this.#background.delete(result.call_id);
      this.#handlers.tool_finished(result, event);
      const show = h("button.quiet", { onclick: () => reveal(element) }, "Show");
      this.#add(
        h(
          "p.note",
          h("span", h("code", printable(result.name)), " has ended in the background"),
          badge(result.outcome),
          show,
        ),
      );
      this.places.set(this.seq, element);
    },
    attempt_failed: ({ usage }) => this.#note(`${plural(usage.length, "failed request")} counted by the provider`),
    input_checked: ({ message }) => message && this.#note("A guard changed the message", parts(message)),
    input_denied: ({ input: [seq], guard, reason }) => {
      this.isDenied ||= seq === this.#promptSeq;
      this.#note(`The guard ${guard} denied a message`, text(reason));
    },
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
    step_started: ({ call_id: id, kind, name, arguments: given, attempt }, event) => {
      if (kind === "now") return this.#note(`Read the time: ${moment(event.timestamp_ms)}`);
      if (attempt > 1) this.#note(`Attempt ${attempt}`);
      this.#step(this.#calls.set(id, new Call(name, given, this.seq > this.recentFrom)).get(id).element, event);
    },
    wait_started: (started, event) => this.#waitStarted(started, event),
    wait_ended: (ended, event) => this.#waitEnded(ended.wait_id, ended, event.timestamp_ms),
    outcome_settled: (settlement) => this.#calls.get(settlement.call_id)?.settle(settlement),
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
      if (this.#background.has(result.call_id)) return; // it only says that the call has started
      this.#call(result).finish(result, this.actions.reply);
      for (const [id, { via }] of this.#waits)
        if (via === result.call_id) this.#waitEnded(id, { outcome: "cancelled" }, end);
      const span = this.#running.get(result.call_id) ?? {};
      Object.assign(span, { start: end - result.duration_ms, end, outcome: result.outcome });
      this.#running.delete(result.call_id);
    },
    approval_requested: ({ call, via, again_for: again }, event) => {
      const card = this.#call({ call_id: via ?? again ?? call.id, name: call.name });
      const showDecision = card.ask(call, !via, this.actions.reply);
      const deadline = call.expires_at && Date.parse(call.expires_at);
      const span = this.isWorkflow ? this.#waitSpan("Approval", "paused", card.element, event, deadline) : {};
      this.#asked.set(call.id, (decision, end) => {
        showDecision(decision);
        Object.assign(span, { end, outcome: decision.approved ? "ok" : "denied" });
      });
    },
    approval_decided: (decision, event) => this.#asked.get(decision.call_id)?.(decision, event.timestamp_ms),
    subagent_event: ({ call_id: callId, session_id: id, event }) => this.#child(callId, id, event.source)?.apply(event),
    context_overflowed: ({ projected_tokens: tokens }) =>
      this.#note(`The provider refused a request of about ${count(tokens)} tokens as too long`),
    compacted: ({ tokens_before: before, tokens_after: after, strategy, messages }) => {
      const label = `Compacted from ${count(before)} to ${count(after)} tokens: ${STRATEGIES[strategy] ?? strategy}`;
      this.compactions.push({ afterTurn: this.turns.length, label });
      this.#note(label, ...messages.filter((message) => message.parts).map(parts));
    },
    run_ended: (ending, event) => this.#ended(ending, event),
  };

  #add(element) {
    this.dropUnfinishedReply();
    if (this.seq <= this.recentFrom) element.classList.add("old");
    this.element.append(element);
    this.places.set(this.seq, element);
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

  #started(
    { run_id: id, agent, message, is_workflow: isWorkflow, is_woken: isWoken, is_background: isBackground },
    event,
  ) {
    this.isWorkflow = isWorkflow;
    this.isOneCall = isBackground;
    this.isDenied = false;
    this.#promptSeq = event.seq;
    if (isWoken || isBackground || (isWorkflow && this.isNested)) return; // a call shows what it was given
    const given = isWorkflow && objectIn(message.parts[0].text);
    const element = given
      ? this.#said("user", `Workflow ${agent}`, { parts: [] }, event, h("span", moment(event.timestamp_ms)))
      : this.#said("user", this.actions.fork ? "User" : "Task", message, event);
    if (given) element.append(fields(given));
    this.places.set(`run:${id}`, element);
  }

  #ended({ run_id: id, status, error, answer, cause, final_text: words }, { timestamp_ms: at }) {
    this.dropUnfinishedReply();
    if (words) this.#add(h("section.message.agent.answer", h("header", h("b", "Answer")), prose(words)));
    if (answer !== null && !(this.isNested && (this.isWorkflow || this.isOneCall))) {
      const [title, value] = this.isWorkflow
        ? ["Result", valueOf(parseJson(answer))]
        : ["Answer", code(answer, "json")];
      this.#add(h("section.message.agent.answer", h("header", h("b", title)), value));
    }
    if (status === "interrupted" && cause !== "fork") this.#note("Interrupted");
    if (status === "failed") {
      this.places.set(`run:${id}`, this.#add(h("div.error.failure", h("strong", "The run failed"), text(error ?? ""))));
    }
    for (const span of this.spans) if (span.kind === "wait") span.end ??= at;
  }

  /** A workflow's steps and waits hang on one line, each with its time. */
  #step(element, { timestamp_ms: at }) {
    const time = new Date(at).toLocaleString([], {
      month: "short",
      day: "numeric",
      hour: "2-digit",
      minute: "2-digit",
      hourCycle: "h23",
    });
    this.#add(h("div.step", h("time", { title: moment(at) }, time), element));
  }

  #waitStarted(started, event) {
    this.#waitEnded(started.again_for, { outcome: "cancelled" }, event.timestamp_ms);
    const wait = new Wait(started, event.timestamp_ms, this.actions.reply);
    const call = this.#calls.get(started.via);
    if (call) call.hold(wait.element);
    else this.#step(wait.element, event);
    const span = this.#waitSpan(wait.label, wait.element.dataset.state, wait.element, event, started.deadline);
    this.#waits.set(started.wait_id, { wait, span, via: started.via });
  }

  #waitEnded(id, ending, end) {
    if (!this.#waits.has(id)) return;
    const { wait, span, via } = this.#waits.get(id);
    Object.assign(span, { end, outcome: wait.end(ending, end) });
    this.#calls.get(via)?.goOn();
    this.#waits.delete(id);
    this.places.set(this.seq, wait.element);
  }

  #waitSpan(label, outcome, element, { timestamp_ms: start }, deadline) {
    this.spans.push({ kind: "wait", label, outcome, start, end: null, deadline, element });
    return this.spans.at(-1);
  }

  #streaming(event) {
    if (!this.#reply) {
      const [reasoning, words] = [h("p.prose.reasoning"), new StreamedProse()];
      const element = this.#add(
        h("section.message.agent", h("header", h("b", event.source)), reasoning, words.element),
      );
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
    const fork = this.actions.fork && h("button.quiet", { onclick, "aria-label": `Fork from turn ${turn}` }, "Fork");
    const inspect = action(() => showRequest(this.id, event.seq, turn, reply));
    const request = h("button.quiet", { onclick: inspect, "aria-label": `Request of turn ${turn}` }, "Request");
    const about = h("span", { title: model }, facts.filter(Boolean).join(" · "));
    const element = this.#said("agent", event.source, reply.message, event, about, h("span.actions", request, fork));
    this.#unpriced.set(event.seq, about);
    for (const part of reply.message.parts.filter((one) => one.type === "tool_call")) {
      this.#calls.set(part.id, new Call(part.name, part.arguments ?? "{}", this.seq > this.recentFrom));
      element.append(this.#calls.get(part.id).element);
    }
    this.turns.push({
      seq: event.seq,
      reported: read || null,
      estimated: reply.projected_tokens,
      window: reply.context_window,
    });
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

  /** A `session.call` has a call with no reply before it. */
  #call({ call_id: id, name }) {
    if (!this.#calls.has(id)) this.#add(this.#calls.set(id, new Call(name, {})).get(id).element);
    this.places.set(this.seq, this.#calls.get(id).element);
    return this.#calls.get(id);
  }

  #child(callId, id, agent, entries) {
    if (!this.#children.has(id) && this.#calls.has(callId)) {
      this.#children.set(id, new Transcript({ id, entries }, {}, true));
      const call = this.#calls.get(callId);
      const isInBackground = id.startsWith(`${this.id}/background:`);
      const caption = isInBackground
        ? "In the background"
        : call.isScript
          ? "The calls of the script"
          : `${agent}, in a session of its own`;
      fill(call.nested, h("p.caption", caption, sessionLink(id, {}, "Open")), this.#children.get(id).element);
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
