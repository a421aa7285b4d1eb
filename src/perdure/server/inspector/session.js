// The open session: its header, transcript, charts and composer.

import { follow, get, post, remove, sessionPath } from "./api.js";
import { contextPlot, Timeline } from "./charts.js";
import { Composer } from "./composer.js";
import { action, badge, byId, coalesced, fill, h, hasChanged, reveal } from "./dom.js";
import { cost, count, exact, moment, plural } from "./format.js";
import { fields } from "./outputs.js";
import { Transcript } from "./transcript.js";

const SETTLE_MS = 150; // between two readings of the session, however fast its events come
const NEAR_THE_END = 80;

export const open = (id) => (location.hash = encodeURIComponent(id));

export class SessionView {
  #closed = new AbortController();
  #isAtEnd = true;
  #isLost = false;
  #title = h("div.title");
  #banners = h("div.banners");
  #queue = h("ul.queue");
  #plot = h("div");
  #about = h("div");
  #timeline = new Timeline();

  constructor(session, agents, onChange) {
    Object.assign(this, { session, agents, onChange });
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
      decide: (call, verdict, body) => ask(post(path("calls", call, verdict), body)),
      fork: async (turn) => open((await post(path("fork"), { turn })).id),
    };
    this.withdraw = action((run) => ask(remove(path("runs", run))));
    this.resume = action(() => ask(post(path("resume"))));
    this.transcript = new Transcript(session, session.parent ? {} : actions);
    this.composer = new Composer(session.id, {
      send: write("runs"),
      steer: write("steer"),
      stop: () => ask(post(path("interrupt"))),
    });

    const scroller = h(
      "div.scrolls",
      { tabindex: 0, role: "region", "aria-label": "Transcript" },
      this.transcript.element,
    );
    this.#stayAtEnd(scroller);
    const section = (title, content) => h("section", h("h2", title), content);
    this.element = h(
      "div.session",
      h("header", h("a.back", { href: "#" }, "Sessions"), this.#title, !session.parent && this.#deleteButton(path())),
      h("div.talk", this.#banners, scroller, !session.parent && h("footer", this.#queue, this.composer.element)),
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
      await this.transcript.loadChildren(this.#closed.signal);
      this.#drawBanners();
    } catch {} // the event stream reports a lost server, and the next event or tick asks again
    await new Promise((go) => setTimeout(go, SETTLE_MS));
  });

  /** Another process's sub-agents and queued prompts send no event here. */
  tick() {
    if (["running", "paused"].includes(this.session.status) || this.session.queued.length) this.refresh();
  }

  #follow() {
    const take = (events) => {
      for (const event of events) this.transcript.apply(event);
      if (events.some((event) => event.seq !== null)) this.refresh();
    };
    const onConnected = () => {
      this.#isLost = false;
      this.transcript.dropUnfinishedReply();
      this.refresh();
    };
    const onLost = (error) => {
      this.#isLost = error?.status === 404 ? "This session has been deleted." : "The connection is lost. Trying again…";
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
    const { id, title, agent, status, parent, metadata, queued, total_tokens: tokens, cost: dollars } = this.session;
    const { turns, compactions, spans } = this.transcript;
    if (this.#closed.signal.aborted) return;
    document.title = `${title || id} · perdure`;
    if (hasChanged(this.#title, [title, status, tokens, dollars])) {
      const facts = [agent, `${count(tokens)} tokens`, dollars === null ? "price unknown" : cost(dollars)];
      const up = parent && [" · part of ", h("a", { href: `#${encodeURIComponent(parent)}` }, parent)];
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
    this.composer.show(this.session, this.agents.includes(agent));
    this.#drawBanners();
  }

  #queued({ run, text }) {
    const withdraw = run && h("button.quiet", { onclick: () => this.withdraw(run) }, "Withdraw");
    return h("li", badge("queued", run ? "queued" : "steering"), h("span", text.slice(0, 300)), withdraw);
  }

  #drawBanners() {
    const { status, agent, parent } = this.session;
    const unknown = [...this.transcript.element.querySelectorAll('.call[data-state="unknown"]')];
    if (!hasChanged(this.#banners, [status, unknown.length, this.#isLost])) return;
    const banner = (state, words, label, onclick) =>
      h("p.banner", { "data-state": state }, h("span", words), label && h("button", { onclick }, label));
    const isServed = this.agents.includes(agent);
    let next = 0;
    fill(
      this.#banners,
      this.#isLost && banner("failed", this.#isLost),
      unknown.length > 0 &&
        banner("unknown", `${plural(unknown.length, "call")} may or may not have taken effect.`, "Show", () =>
          reveal(unknown[next++ % unknown.length]),
        ),
      !parent && isServed && status === "failed" && banner("failed", "The last run failed.", "Try again", this.resume),
      !parent &&
        !isServed &&
        status === "running" &&
        banner("queued", "Its agent is not served here. If no other process is running it, use “perdure resume”."),
    );
  }
}
