// All that needs a person, across sessions.

import { get, post, sessionPath } from "./api.js";
import { answerForm, approvalForm, replies, settlementForm } from "./asks.js";
import { action, badge, byId, coalesced, fill, h, hasChanged, page, setTitle, timeLeft } from "./dom.js";
import { ago, exact, moment, plural, printable } from "./format.js";
import { fields, text } from "./outputs.js";
import { sessionLink } from "./routes.js";

const PAGE = 20; // of each kind
const WEEK_MS = 7 * 86_400_000;
const SEEN = `perdure-failures-seen:${location.pathname}`;
const KINDS = { paused: "Approvals and questions", unknown: "Unknown outcomes", failed: "Failures" };

const total = ({ counts }, kinds = Object.keys(KINDS)) => kinds.reduce((sum, kind) => sum + counts[kind], 0);
const told = (found, kinds = Object.keys(KINDS)) =>
  exact(total(found, kinds)) + (kinds.some((kind) => found.counts[kind] >= found.most) ? "+" : "");

/** Reads up to `limit` of each kind, and shows their count beside the link and in the tab's title. */
export async function readAttention(limit = 0) {
  const since = Math.max(Date.now() - WEEK_MS, Number(localStorage.getItem(SEEN)) || 0);
  const found = await get("inspector/attention", { limit, failed_since: since });
  const count = total(found) ? told(found) : "";
  byId("needed").textContent = count;
  setTitle({ count });
  return found;
}

/** A card stays in its place once it is dealt with, and new ones go last, so no click can land on another call. */
export class Inbox {
  #limit = PAGE;
  #cards = new Map();
  #latestFailure = 0;
  #unserved = h("div");
  #list = h("div.cards");
  #empty = h(
    "div.empty",
    { hidden: true },
    h("h2", "Nothing needs you"),
    h("p", "Approvals, questions, unknown outcomes and failures gather here."),
  );
  #more = h("button", { hidden: true, onclick: () => this.#showMore() }, "Show more");
  #seen = h("button.quiet", { hidden: true, onclick: () => this.#markSeen() }, "Mark failures as seen");
  #filters = Object.entries({ "": "All", ...KINDS }).map(([kind, label]) =>
    h("button.chip", { value: kind, "aria-pressed": String(!kind), onclick: () => this.#filter(kind) }, label, h("b")),
  );
  element = page(
    "Needs you",
    this.#seen,
    h("div.buttons", this.#filters),
    this.#unserved,
    this.#empty,
    this.#list,
    this.#more,
  );

  tick = coalesced(async () => {
    const found = await readAttention(this.#limit).catch(() => null);
    if (!found) return;
    const open = new Map([...found.paused.flatMap(asked), ...found.unknown.map(unknown), ...found.failed.map(failed)]);
    for (const [key, item] of open) if (!this.#cards.has(key)) this.#add(key, item);
    const isWhole = (kind) => found.counts[kind] <= this.#limit;
    for (const [key, card] of this.#cards) if (!open.has(key) && isWhole(card.kind)) card.finish("dealt with");
    for (const filter of this.#filters)
      filter.lastChild.textContent = told(found, filter.value ? [filter.value] : undefined);
    this.#latestFailure = Date.parse(found.failed[0]?.at);
    this.#seen.hidden = !found.failed.length;
    this.#more.hidden = Object.keys(KINDS).every(isWhole);
    if (hasChanged(this.#unserved, found.unserved)) fill(this.#unserved, Object.entries(found.unserved).map(unserved));
    this.#unserved.hidden = !this.#unserved.children.length;
    this.#empty.hidden = this.#cards.size > 0 || !this.#unserved.hidden;
    this.most = found.most;
  });

  #add(key, { kind, label, session, at, place, draw }) {
    const state = h("span", badge(kind, label));
    const finish = (word) => {
      if (body.inert) return;
      if (body.contains(document.activeElement)) link.focus({ preventScroll: true });
      body.inert = true;
      element.dataset.state = "done";
      fill(state, badge("ok", word));
    };
    const done = (word) => {
      finish(word);
      this.tick();
    };
    const link = sessionLink(session.id, place, session.title || session.id);
    const facts = h("span.facts", { title: moment(at) }, `${session.agent} · ${ago(at)}`);
    const body = h("div", draw(replies(session.id, done), done));
    const element = h("article.card", { "data-state": kind, "data-kind": kind }, h("header", state, link, facts), body);
    this.#cards.set(key, { kind, element, finish });
    this.#list.append(element);
  }

  #filter(kind) {
    this.#list.dataset.only = kind;
    for (const filter of this.#filters) filter.ariaPressed = String(filter.value === kind);
  }

  #showMore() {
    this.#limit = Math.min(this.#limit + PAGE, this.most);
    this.tick();
  }

  #markSeen() {
    localStorage.setItem(SEEN, this.#latestFailure + 1);
    for (const [key, card] of this.#cards) {
      if (card.kind !== "failed") continue;
      card.element.remove();
      this.#cards.delete(key);
    }
    this.tick();
  }
}

function unserved([agent, due]) {
  const words = `No worker has “${printable(agent)}”, which holds up ${plural(due, "session")}. Start a worker with it.`;
  return h("p.banner", { "data-state": "paused" }, h("span", words));
}

function asked(session) {
  const item = (one, label, draw) => [
    JSON.stringify([session.id, one.id]),
    { kind: "paused", label, session, at: Date.parse(one.raised_at), draw },
  ];
  const question = (wait) => (reply) => [
    h(
      "p.lead",
      h("strong", { dir: "auto" }, printable(wait.name)),
      wait.expires_at && timeLeft(Date.parse(wait.expires_at)),
    ),
    wait.kind === "question"
      ? answerForm(wait, reply)
      : h("p.notice", "The front end that sent the prompt runs this tool."),
  ];
  const waits = (session.waits ?? []).filter((wait) => wait.kind === "question" || wait.kind === "tool");
  return [
    ...session.pending.map((call) => item(call, "approval", (reply) => approvalForm(call, reply))),
    ...waits.map((wait) => item(wait, wait.kind === "tool" ? "front end" : "question", question(wait))),
  ];
}

function unknown({ session, id, name, seq, arguments: given, at_ms: at, is_within: isWithin, within }) {
  const named = (text) => h("strong", printable(text));
  const doubt = (subject, values) => [h("p", subject, " may or may not have taken effect."), fields(values)];
  const draw = (reply) => [
    within.length
      ? within.map((call) => doubt([named(call.name), ", called within ", named(name), ","], call.arguments))
      : doubt([isWithin && "A call within ", named(name)], given),
    settlementForm(id, reply),
  ];
  const item = { kind: "unknown", label: "outcome unknown", session, at, place: { at: seq }, draw };
  return [JSON.stringify([session.id, seq]), item];
}

function failed({ session, run, error, at, can_retry: canRetry }) {
  const draw = (_, done) => {
    const onclick = action(() => post(sessionPath(session.id, "resume")).then(() => done("tried again")));
    return [text(error ?? ""), canRetry && h("div.buttons", h("button", { onclick }, "Try again"))];
  };
  const item = { kind: "failed", label: "failed", session, at: Date.parse(at), place: { run }, draw };
  return [JSON.stringify([session.id, run, at]), item];
}
