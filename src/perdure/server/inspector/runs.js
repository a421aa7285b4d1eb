// Runs across sessions, and schedules.

import { get, list } from "./api.js";
import { badge, coalesced, fill, grid, h, hasChanged, page, select, timeLeft } from "./dom.js";
import { ago, cost, count, duration, jsonOrText, moment, plural, printable } from "./format.js";
import { keptInAddress, sessionLink } from "./routes.js";

const PAGE = 50;
const LATE_MS = 60_000;
const STATUSES = ["running", "paused", "waiting", "finished", "interrupted", "failed"];
const PERIODS = { "": "Any time", 1: "Last hour", 24: "Last day", 168: "Last week" };

const when = (at) => h("time", { title: moment(Date.parse(at)) }, ago(Date.parse(at)));

/** Draws again only what has changed, and never under the keyboard's focus. */
function redraw(element, value, draw) {
  if (!element.contains(document.activeElement) && hasChanged(element, value)) fill(element, draw());
}

export class Runs {
  #wanted = PAGE;
  #table = h("div");
  #more = h("button", { hidden: true, onclick: () => this.#load(this.#wanted + PAGE) }, "Show older runs");

  constructor() {
    const statuses = Object.fromEntries(STATUSES.map((status) => [status, status[0].toUpperCase() + status.slice(1)]));
    const controls = {
      status: select("Status of runs", Object.entries({ "": "Any status", ...statuses, unknown: "Outcome unknown" })),
      hours: select(
        "Period",
        Object.entries(PERIODS).sort(([one], [other]) => one - other),
      ),
      agent: h("input", { "aria-label": "Agent", placeholder: "Agent or workflow", size: 15 }),
      having: h("input", { "aria-label": "Metadata", placeholder: "Metadata, as key=value", size: 19 }),
    };
    this.filters = keptInAddress(controls, () => this.#load(PAGE));
    this.element = page("Runs", Object.values(controls), this.#table, this.#more);
  }

  #load(wanted) {
    this.#wanted = wanted;
    this.tick();
  }

  tick = coalesced(async () => {
    const { status, hours, agent, having } = this.filters;
    const query = {
      ...(status.value === "unknown" ? { unknown: true } : { status: status.value }),
      agent: agent.value.trim(),
      metadata: having.value.trim() && JSON.stringify(metadataIn(having.value)),
      since: hours.value && new Date(Date.now() - hours.value * 3_600_000).toISOString(),
    };
    try {
      const { items: runs, hasMore } = await list("inspector/runs", query, this.#wanted);
      this.#more.hidden = !hasMore;
      const headers = ["Status", "Agent", "Prompt", "Changed", "Took", "Tokens", "Cost"];
      const drawn = () => (runs.length ? grid(headers, runs.map(runRow), 3) : h("p.empty", "No run matches."));
      redraw(this.#table, [runs, runs.map((run) => ago(Date.parse(run.changed_at)))], drawn);
    } catch (error) {
      if (error.status) redraw(this.#table, error.message, () => h("p.problem", error.message));
    }
  });
}

/** A value that reads as JSON is that, so a string of digits goes in quotes. */
function metadataIn(written) {
  const [key, ...rest] = written.split("=");
  return { [key.trim()]: jsonOrText(rest.join("=").trim()) };
}

function runRow(run) {
  const labels = Object.entries(run.metadata).map(
    ([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`,
  );
  return [
    badge(run.status),
    printable(run.agent),
    [
      h(
        "div.clipped",
        sessionLink(run.session_id, { run: run.run_id }, run.title || run.session_id),
        h("span.hint", printable(labels.join(" · "))),
      ),
      run.error && h("div.problem.clipped", { title: run.error }, printable(run.error)),
      run.unknown.length > 0 && badge("unknown", plural(run.unknown.length, "unknown outcome")),
    ],
    when(run.changed_at),
    run.duration !== null && duration(run.duration * 1000),
    count(run.input_tokens + run.output_tokens),
    run.cost === null ? h("span.hint", "unknown") : cost(run.cost),
  ];
}

const isMissed = (tick) => Date.now() - Date.parse(tick) > LATE_MS;
const missed = () => badge("failed", "missed: no worker has it");

export class Schedules {
  #table = h("div");
  element = page("Schedules", null, this.#table);

  tick = coalesced(async () => {
    const { schedules } = await get("schedules").catch(() => ({}));
    if (!schedules) return;
    const row = ({ name, agent, when: timing, last, next }) => [
      h("b", printable(name)),
      printable(agent),
      h("code", timing),
      last
        ? h(
            "div.buttons",
            badge(last.status ?? "deleted"),
            sessionLink(last.session_id, {}, moment(Date.parse(last.at))),
          )
        : "Not yet",
      h("div.buttons", moment(Date.parse(next)), isMissed(next) ? missed() : timeLeft(Date.parse(next))),
    ];
    redraw(this.#table, [schedules, schedules.map((one) => isMissed(one.next))], () =>
      schedules.length
        ? grid(["Schedule", "Runs", "When", "Last tick", "Next tick"], schedules.map(row))
        : h("p.empty", "No worker has a schedule."),
    );
  });
}
