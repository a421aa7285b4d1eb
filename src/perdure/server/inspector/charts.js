// The plot of context size, and the timeline of calls.

import { fill, h, hasChanged, reveal, svg, timeLeft } from "./dom.js";
import { count, duration, exact } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 168, 36, 8, 12, 22];
const MOST_DOTS = 60;
const FAR_ABOVE = 8; // a window this many times the largest request would flatten the lines, so it is left off scale

export function contextPlot(turns, compactions) {
  if (!turns.length) return h("p.hint", "Appears after the first reply.");
  const peak = (pick) => turns.reduce((most, turn) => Math.max(most, pick(turn) ?? 0), 1);
  const [used, room] = [peak((turn) => Math.max(turn.reported, turn.estimated)), peak((turn) => turn.window)];
  const showsWindow = room > 1 && room < used * FAR_ABOVE;
  const step = roundStep(Math.max(used, showsWindow ? room : 0, 4) / 4);
  const top = Math.ceil((Math.max(used, showsWindow ? room : 0) * 1.02) / step) * step;
  const x = (index) => LEFT + ((index + 0.5) / turns.length) * (WIDTH - LEFT - RIGHT);
  const y = (tokens) => HEIGHT - BOTTOM - (tokens / top) * (HEIGHT - TOP - BOTTOM);
  const line = (name) => turns.flatMap((turn, at) => (turn[name] ? `${x(at)},${y(turn[name])}` : [])).join(" ");
  const level = (turn, at) => (turn.window ? `M${x(at - 0.5)},${y(turn.window)}H${x(at + 0.5)}` : "");

  const grid = Array.from({ length: Math.round(top / step) + 1 }, (_, at) => [
    svg("line.grid", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(at * step), y2: y(at * step) }),
    svg("text", { x: LEFT - 6, y: y(at * step) + 3.5, "text-anchor": "end" }, count(at * step)),
  ]);
  const every = Math.max(1, roundStep(turns.length / 8));
  const numbers = turns.map(
    (_, at) => (at + 1) % every === 0 && svg("text", { x: x(at), y: HEIGHT - 6, "text-anchor": "middle" }, at + 1),
  );
  const marks = compactions.map(({ afterTurn, label }) => {
    const at = x(afterTurn - 0.5);
    return svg("path.compaction", { d: `M${at},${HEIGHT - BOTTOM}V${TOP}l-3.5,-6h7l-3.5,6` }, svg("title", label));
  });
  const dot = (turn, at) => {
    const told = `Turn ${at + 1}: ${turn.reported ? exact(turn.reported) : "nothing"} reported, ${exact(turn.estimated)} estimated`;
    const kind = turn.reported ? "circle.reported" : "circle.estimated";
    return svg(kind, { cx: x(at), cy: y(turn.reported ?? turn.estimated), r: 3 }, svg("title", told));
  };

  const last = turns.at(-1);
  const now = last.reported ?? last.estimated;
  const share = last.window
    ? ` of ${count(last.window)} tokens (${Math.round((100 * now) / last.window)}%)`
    : " tokens";
  const key = (kind, label) => h("li", h(`i.${kind}`), label);
  return [
    h("p.headline", h("b", count(now)), share),
    svg(
      "svg.plot",
      {
        viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
        role: "img",
        "aria-label": `Context size in each turn, now ${exact(now)}${share}`,
      },
      grid,
      numbers,
      showsWindow && svg("path.window", { d: turns.map(level).join("") }),
      marks,
      svg("polyline.estimated", { points: line("estimated") }),
      svg("polyline.reported", { points: line("reported") }),
      turns.length <= MOST_DOTS && turns.map(dot),
    ),
    h(
      "ul.legend",
      key("reported", "Reported"),
      key("estimated", "Estimated"),
      room > 1 && key("window", showsWindow ? "Window" : "Window (off scale)"),
      compactions.length > 0 && key("compaction", "Compaction"),
    ),
  ];
}

/** The least of 1, 2, 5, 10, 20… that is not below `value`. */
export function roundStep(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((factor) => factor * power >= value) * power;
}

/** Time in which nothing ran is left out, and a wait is drawn short however long it was. Rows keep their focus. */
export class Timeline {
  #rows = new Map();
  #total = h("p.headline");
  #list = h("ol.timeline", { onkeydown: (event) => this.#move(event) });
  element = h("div", this.#total, this.#list);

  draw(spans, isRunning) {
    const now = Date.now();
    const endOf = (span) => Math.max(span.start, span.end ?? (isRunning || span.kind === "wait" ? now : 0));
    const { places, width, worked, waited } = scale(spans, endOf);
    this.#total.className = spans.length ? "headline" : "hint";
    const totals = [h("b", duration(worked)), " at work", waited >= 1000 && `, ${duration(waited)} waiting`];
    fill(this.#total, spans.length ? totals : "No calls yet.");
    const list = this.#list;
    const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 8;
    const percent = (length) => `${((100 * length) / (width || 1)).toFixed(1)}%`;
    for (const span of spans) {
      const { bar, took } = this.#rows.get(span) ?? this.#addRow(span);
      const [from, to] = [places.get(span.start), places.get(endOf(span))];
      Object.assign(bar.style, { left: percent(from), width: percent(to - from) });
      bar.dataset.state = span.outcome ?? span.kind;
      if (hasChanged(took, [span.end, span.outcome])) fill(took, timeOf(span));
    }
    if (wasAtEnd) list.scrollTop = list.scrollHeight;
  }

  #addRow(span) {
    const row = { bar: h("i"), took: h("span.took") };
    const attributes = { onclick: () => reveal(span.element), tabindex: this.#rows.size ? -1 : 0, title: span.label };
    this.#list.append(
      h("li", h(`button.of-${span.kind}`, attributes, h("span.label", span.label), h("span.track", row.bar), row.took)),
    );
    this.#rows.set(span, row);
    return row;
  }

  /** One stop for Tab, and the arrows within it. */
  #move(event) {
    const item = event.target.closest("li");
    const next = { ArrowDown: item.nextSibling, ArrowUp: item.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.firstChild.focus();
  }
}

function timeOf({ outcome, start, end, deadline }) {
  if (outcome === "unknown") return "unknown";
  return end !== null ? duration(Math.max(0, end - start)) : deadline ? timeLeft(deadline) : "…";
}

/** Where on the track each start and end falls. */
function scale(spans, endOf) {
  const edges = spans.flatMap((span) => [
    { at: span.start, isWait: span.kind === "wait", change: 1 },
    { at: endOf(span), isWait: span.kind === "wait", change: -1 },
  ]);
  edges.sort((one, other) => one.at - other.at);
  let [working, waiting, worked, waited] = [0, 0, 0, 0];
  for (const [index, edge] of edges.entries()) {
    const length = index ? edge.at - edges[index - 1].at : 0;
    edge.worked = working > 0 ? length : 0;
    edge.waited = working <= 0 && waiting > 0 ? length : 0;
    [worked, waited] = [worked + edge.worked, waited + edge.waited];
    if (edge.isWait) waiting += edge.change;
    else working += edge.change;
  }
  const longestWait = Math.max(worked / 3, 1);
  let width = 0;
  const places = new Map(edges.map((edge) => [edge.at, (width += edge.worked + Math.min(edge.waited, longestWait))]));
  return { places, width, worked, waited };
}
