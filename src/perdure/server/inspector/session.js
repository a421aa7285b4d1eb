// The open session: its header, transcript, charts and composer.

import { follow, get, post, remove, sessionPath } from "./api.js";
import { replies } from "./asks.js";
import { BackgroundTray } from "./background.js";
import { contextPlot, Timeline } from "./charts.js";
import { Composer } from "./composer.js";
import { action, badge, byId, coalesced, fill, h, hasChanged, reveal, setTitle, timeLeft } from "./dom.js";
import { cost, count, exact, isActive, moment, plural } from "./format.js";
import { fields } from "./outputs.js";
import { open, sessionLink } from "./routes.js";
import { Transcript } from "./transcript.js";
import { WorkflowBar } from "./workflow.js";

const SETTLE_MS = 150; // between two readings of the session, however fast its events come
const NEAR_THE_END = 80;
const INNERMOST_UNKNOWN = '.call[data-state="unknown"]:not(:has(.call[data-state="unknown"]))';
const FAILED = '.call:is([data-state="error"], [data-state="rejected"], [data-state="unknown"]), .failure';

export class SessionView {
  #closed = new AbortController();
  #isAtEnd = true;
  #isLost = false;
  #title = h("div.title");
  #banners = h("div.banners");
  #queue = h("ul.queue");
  #plot = h("div");
  #about = h("div");
  #controls = h("div");
  #failures = h("button.quiet", { hidden: true, "aria-keyshortcuts": "f", onclick: () => this.nextFailure() });
  #lastFailure = null;
  #place = null; // to go to, once it has been read
  #timeline = new Timeline();

  constructor(session, served, onChange) {
    Object.assign(this, { session, onChange });
    this.program = served.find(({ name, aliases }) => [name, ...aliases].includes(session.agent));
    const path = (...steps) => sessionPath(session.id, ...steps);
    const ask = async (request) => {
      await request;
      this.refresh();
    };
    const write = (step) => (input, key) => {
      this.#isAtEnd = true;
      return ask(post(path(step), { input }, key));
    };
    const actions = {
      reply: replies(session.id, () => {
        this.refresh();
        onChange();
      }),
      fork: async (turn) => open((await post(path("fork"), { turn })).id),
    };
    this.withdraw = action((run) => ask(remove(path("runs", run))));
    this.resume = action(() => ask(post(path("resume"))));
    this.transcript = new Transcript(session, session.parent ? {} : actions);
    const controls = { send: write("runs"), steer: write("steer"), stop: () => ask(post(path("interrupt"))) };
    this.composer = new Composer(session.id, controls);
    this.tray = new BackgroundTray({
      reply: actions.reply,
      cancel: (call) => ask(remove(path("background", call))),
      show: (call) => this.#reveal(this.transcript.elementOf(call)),
    });
    this.bar = new WorkflowBar(this.program, { ...controls, signal: actions.reply.signal });

    const scroller = h(
      "div.scrolls",
      { tabindex: 0, role: "region", "aria-label": "Transcript" },
      this.transcript.element,
    );
    this.#stayAtEnd(scroller);
    scroller.addEventListener(
      "toggle",
      ({ target }) => target.matches(".call[open]:has(.transcript:empty)") && this.refresh(),
      true,
    );
    const section = (title, content) => h("section", h("h2", title), content);
    this.element = h(
      "div.session",
      h(
        "header",
        h("a.back", { href: "#" }, "Sessions"),
        this.#title,
        this.#failures,
        !session.parent && this.#deleteButton(path()),
      ),
      h(
        "div.talk",
        this.#banners,
        scroller,
        !session.parent && h("footer", this.tray.element, this.#queue, this.#controls),
      ),
      h(
        "aside.scrolls",
        { "aria-label": "Charts and details" },
        section("Context", this.#plot),
        section("Timeline", this.#timeline.element),
        section("Details", this.#about),
      ),
    );
    this.#draw();
    this.#follow();
  }

  close() {
    this.#closed.abort();
  }

  /** Go to a stored event or a run. */
  goTo({ at, run }) {
    this.#place = run ? `run:${run}` : Number(at) || null;
    if (this.transcript.seq >= this.session.entries) this.#arrive();
  }

  #arrive() {
    const { places } = this.transcript;
    let place = this.#place;
    while (place > 1 && !places.has(place)) place = Math.min(place - 1, this.transcript.seq); // not all are drawn
    this.#place = null;
    this.#reveal(places.get(place));
  }

  #reveal(element) {
    if (element) this.#isAtEnd = false;
    reveal(element);
  }

  nextFailure() {
    const all = [...this.transcript.element.querySelectorAll(FAILED)];
    this.#lastFailure = all[(all.indexOf(this.#lastFailure) + 1) % all.length];
    this.#reveal(this.#lastFailure);
    this.#drawFailures();
  }

  refresh = coalesced(async () => {
    if (this.#closed.signal.aborted) return;
    try {
      const before = this.session.status;
      this.session = await get(sessionPath(this.session.id));
      if (this.session.status !== before) {
        byId("announcer").textContent = `The session is ${this.session.status}`;
        this.onChange();
      }
      this.#draw();
      await Promise.all([this.transcript.loadCosts(), this.transcript.loadChildren(this.#closed.signal)]);
      this.#drawBanners();
      this.#drawFailures();
    } catch {} // the event stream reports a lost server, and the next event or tick asks again
    await new Promise((go) => setTimeout(go, SETTLE_MS));
  });

  /** Another process's sub-agents and queued prompts send no event here. */
  tick() {
    if (isActive(this.session.status) || this.session.queued.length || this.session.background) this.refresh();
  }

  #follow() {
    const take = (events) => {
      for (const event of events) this.transcript.apply(event);
      if (!events.some((event) => event.seq !== null)) return;
      if (this.transcript.seq < this.session.entries) return; // the past is still coming, and is drawn once
      this.transcript.markFork();
      if (this.#place) this.#arrive();
      this.refresh();
    };
    const onConnected = () => {
      this.#isLost = false;
      this.transcript.dropUnfinishedReply();
      this.refresh();
    };
    const onLost = (error) => {
      const refusal = error?.status < 500 && error.message; // a server that cannot be reached has a sign of its own
      this.#isLost = error?.status === 404 ? "This session has been deleted." : refusal;
      if (error?.status === 404) this.close();
      this.#drawBanners();
    };
    follow(this.session.id, { after: () => this.transcript.seq, take, onConnected, onLost }, this.#closed.signal);
  }

  /** Keep the newest in view, unless the person has scrolled up to read. */
  #stayAtEnd(scroller) {
    let last = 0;
    scroller.addEventListener("scroll", () => {
      const isNear = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
      if (isNear || scroller.scrollTop < last) this.#isAtEnd = isNear;
      last = scroller.scrollTop;
    });
    const observer = new ResizeObserver(() => this.#isAtEnd && (scroller.scrollTop = scroller.scrollHeight));
    observer.observe(this.transcript.element);
    observer.observe(scroller);
    this.#closed.signal.addEventListener("abort", () => observer.disconnect());
  }

  #deleteButton(path) {
    const onclick = action(async () => {
      if (!confirm("Delete this session, with its sub-agents and files? This cannot be undone.")) return;
      await remove(path);
      location.hash = "";
    });
    return h("button.quiet", { onclick }, "Delete");
  }

  #draw() {
    const { id, title, status, parent, metadata, queued, total_tokens: tokens, cost: dollars } = this.session;
    const { turns, compactions, spans, holder } = this.transcript;
    const agent = [...new Set([this.session.agent, holder ?? this.session.agent])].join(" → ");
    if (this.#closed.signal.aborted) return;
    setTitle({ subject: title || id });
    if (hasChanged(this.#title, [title, agent, status, tokens, dollars])) {
      const facts = tokens
        ? [agent, `${count(tokens)} tokens`, dollars === null ? "price unknown" : cost(dollars)]
        : [agent];
      const origin = this.session.forked_from;
      const up = parent ? [" · part of ", sessionLink(parent)] : origin && [" · forked from ", sessionLink(origin)];
      fill(this.#title, h("h1", { dir: "auto" }, title || id), h("p", badge(status), h("span", facts.join(" · "), up)));
    }
    if (hasChanged(this.#queue, queued))
      fill(
        this.#queue,
        queued.map((item) => this.#queued(item)),
      );
    if (hasChanged(this.#plot, [turns.length, compactions.length])) fill(this.#plot, contextPlot(turns, compactions));
    if (hasChanged(this.#about, [tokens, metadata])) {
      const own = { id, created: moment(this.session.created_ms), tokens: exact(tokens) };
      fill(this.#about, fields(own), Object.keys(metadata).length > 0 && [h("h2", "Metadata"), fields(metadata)]);
    }
    this.#timeline.draw(spans, status === "running");
    const isWorkflow = this.program ? this.program.kind === "workflow" : this.transcript.isWorkflow;
    const controls = isWorkflow ? this.bar : this.composer;
    if (hasChanged(this.#controls, isWorkflow)) fill(this.#controls, controls.element);
    this.tray.draw(this.session.background ?? []);
    controls.show({ status, agent: holder ?? agent }, this.program !== undefined);
    this.#plot.parentElement.hidden = isWorkflow && !turns.length;
    this.#drawBanners();
  }

  #queued({ run, text, not_before: start }) {
    const withdraw = run && h("button.quiet", { onclick: () => this.withdraw(run) }, "Withdraw");
    const state = badge("queued", run ? "queued" : "steering");
    return h("li", state, h("span", text.slice(0, 300)), start && timeLeft(Date.parse(start)), withdraw);
  }

  #drawFailures() {
    const all = [...this.transcript.element.querySelectorAll(FAILED)];
    const at = all.indexOf(this.#lastFailure) + 1;
    this.#failures.hidden = !all.length;
    fill(this.#failures, "Next failure ", badge("failed", at ? `${at} of ${all.length}` : all.length));
  }

  #drawBanners() {
    const { status, parent } = this.session;
    const unknown = [...this.transcript.element.querySelectorAll(INNERMOST_UNKNOWN)];
    const canRetry = status === "failed" && !this.transcript.isDenied;
    if (!hasChanged(this.#banners, [status, canRetry, unknown.length, this.#isLost])) return;
    const banner = (state, words, label, onclick) =>
      h("p.banner", { "data-state": state }, h("span", words), label && h("button", { onclick }, label));
    const isServed = this.program !== undefined;
    let next = 0;
    fill(
      this.#banners,
      this.#isLost && banner("failed", this.#isLost),
      unknown.length > 0 &&
        banner("unknown", `${plural(unknown.length, "call")} may or may not have taken effect.`, "Show", () =>
          this.#reveal(unknown[next++ % unknown.length]),
        ),
      !parent && status === "failed" && banner("failed", "The last run failed.", canRetry && "Try again", this.resume),
      !parent &&
        !isServed &&
        status === "running" &&
        banner("queued", "Its agent is not served here. If no worker has it either, use “perdure resume”."),
    );
  }
}
