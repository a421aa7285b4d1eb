// Spend over time, by group.

import { get, list } from "./api.js";
import { roundStep } from "./charts.js";
import { coalesced, fill, grid, h, hasChanged, page, select, svg, tiles } from "./dom.js";
import { cost, count, exact, plural, printable } from "./format.js";
import { current, keptInAddress } from "./routes.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [960, 260, 56, 14, 10, 24];
const STALE_MS = 30_000;
const MEASURES = {
  dollars: { of: (sum) => sum.known_cost, told: cost },
  tokens: { of: (sum) => sum.input_tokens + sum.output_tokens, told: count },
};

const day = (at) => new Date(at).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
const nameOf = (group) =>
  group === null ? "(none)" : printable(typeof group === "string" ? group : JSON.stringify(group));
const dollars = (sum) =>
  !sum.has_unpriced ? cost(sum.known_cost) : sum.known_cost ? `over ${cost(sum.known_cost)}` : "unknown";

export class Spend {
  #readAt = 0;
  #report = h("div.report");

  constructor() {
    const groupings = new Set(["agent", "model", current().place.by || "agent"]);
    const controls = {
      by: select(
        "Group by",
        [...groupings].map((key) => [key, `By ${key}`]),
      ),
      days: select(
        "Period",
        [7, 30, 90].map((days) => [days, `Last ${days} days`]),
        "30",
      ),
      measure: select("Measure", Object.entries({ dollars: "Dollars", tokens: "Tokens" })),
    };
    this.controls = keptInAddress(controls, this.#load);
    this.element = page("Spend", Object.values(controls), this.#report);
    const offerKeys = ({ items }) => {
      const keys = new Set(items.flatMap((session) => Object.keys(session.metadata)));
      for (const key of keys) if (!groupings.has(key)) controls.by.append(new Option(`By ${key}`, key));
    };
    list("sessions", {}, 200).then(offerKeys, () => {});
  }

  tick() {
    if (Date.now() - this.#readAt > STALE_MS) this.#load();
  }

  #load = coalesced(async () => {
    const by = this.controls.by.value;
    const measure = this.controls.measure.value || "dollars";
    try {
      const report = await get("inspector/spend", { group_by: by, days: this.controls.days.value });
      this.#readAt = Date.now();
      if (hasChanged(this.#report, [report, by, measure])) fill(this.#report, drawn(report, by, MEASURES[measure]));
    } catch (error) {
      if (error.status && hasChanged(this.#report, error.message)) fill(this.#report, h("p.problem", error.message));
    }
  });
}

function drawn({ total, groups, group_count: groupCount, days }, by, measure) {
  if (!total.requests) return h("p.empty", "No model was called in this period.");
  const coloured = days[0].parts.length - 1;
  const names = [...groups.slice(0, coloured).map((one) => nameOf(one.group)), "all others"];
  const tone = (at) => (at < coloured ? `series-${at}` : "series-rest");
  const today = days.at(-1).parts.reduce((sum, part) => sum + measure.of(part), 0);
  const row = (one, at) => [
    h("span.key", h(`i.${tone(at)}`), linkToRuns(by, one.group)),
    h("span.share", h(`i.${tone(at)}`, { style: { width: `${(100 * measure.of(one)) / (measure.of(total) || 1)}%` } })),
    exact(one.requests),
    count(one.input_tokens),
    count(one.output_tokens),
    dollars(one),
  ];
  return [
    tiles([
      ["Cost", dollars(total), total.has_unpriced && "Some prices are not known"],
      ["Today", measure.told(today), "Days are in UTC"],
      [
        "Tokens",
        count(MEASURES.tokens.of(total)),
        `${count(total.input_tokens)} in, ${count(total.output_tokens)} out`,
      ],
      ["Requests", exact(total.requests), `in ${plural(groupCount, "group")}`],
    ]),
    bars(days, names, tone, measure),
    grid([by, "Share", "Requests", "Input", "Output", "Cost"], groups.map(row), 2),
    groupCount > groups.length &&
      h("p.hint", `The ${groups.length} largest of ${exact(groupCount)}. “perdure usage” lists all.`),
  ];
}

function linkToRuns(by, group) {
  if (by === "model" || group === null) return nameOf(group);
  const filter = by === "agent" ? { agent: group } : { having: `${by}=${JSON.stringify(group)}` };
  return h("a", { href: `#/runs?${new URLSearchParams(filter)}` }, nameOf(group));
}

function bars(days, names, tone, { of, told }) {
  const peak = Math.max(...days.map(({ parts }) => parts.reduce((sum, part) => sum + of(part), 0))) || 1;
  const step = roundStep(peak / 4);
  const lines = Math.ceil(peak / step);
  const y = (amount) => HEIGHT - BOTTOM - (amount / (lines * step)) * (HEIGHT - TOP - BOTTOM);
  const slot = (WIDTH - LEFT - RIGHT) / days.length;
  const levels = Array.from({ length: lines + 1 }, (_, at) => [
    svg("line.grid", { x1: LEFT, x2: WIDTH, y1: y(at * step), y2: y(at * step) }),
    svg("text", { x: LEFT - 8, y: y(at * step) + 4, "text-anchor": "end" }, told(at * step)),
  ]);
  const bar = ({ at, parts }, place) => {
    let below = 0;
    const x = LEFT + place * slot;
    const pieces = parts.map((part, group) => {
      const box = { x: x + slot * 0.14, width: slot * 0.72, y: y((below += of(part))), height: y(0) - y(of(part)) };
      return of(part) > 0 && svg(`rect.${tone(group)}`, box);
    });
    const details = parts.flatMap((part, group) => (part.requests ? `${names[group]}: ${told(of(part))}` : []));
    const isNamed = (days.length - 1 - place) % Math.ceil(days.length / 10) === 0;
    return svg(
      "g.day",
      svg("title", [`${day(at)}: ${told(below)}`, ...details].join("\n")),
      svg("rect.slot", { x, width: slot, y: TOP, height: HEIGHT - TOP - BOTTOM }),
      pieces,
      isNamed && svg("text", { x: x + slot / 2, y: HEIGHT - 6, "text-anchor": "middle" }, day(at)),
    );
  };
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Spend on each day" };
  return svg("svg.plot.bars", attributes, levels, days.map(bar));
}
