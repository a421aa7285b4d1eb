// One turn: what it used and cost, and the request that the model was sent.

import { get, sessionPath } from "./api.js";
import { h, showDialog, tiles } from "./dom.js";
import { cost, duration, exact, plural, printable } from "./format.js";
import { code, json, media, text } from "./outputs.js";

const LAST = 6; // messages that are drawn at first

export async function showRequest(id, seq, turn, reply) {
  const request = await get(`inspector/${sessionPath(id, "requests", seq)}`);
  const { input_tokens: read = 0, output_tokens: written = 0, model = "unknown model", ...others } = request.usage;
  const among = (number, words) => number > 0 && `${exact(number)} ${words}`;
  const cached = [among(others.cache_read_tokens, "from the cache"), among(others.cache_write_tokens, "cached")];
  const save = `data:application/octet-stream,${encodeURIComponent(JSON.stringify(request, null, 2).toWellFormed())}`;
  showDialog(
    `Turn ${turn} · ${model}`,
    tiles([
      ["Input tokens", exact(read), cached.filter(Boolean).join(", ") || `${exact(reply.projected_tokens)} estimated`],
      ["Output tokens", exact(written), among(others.reasoning_tokens, "of reasoning")],
      ["Cost", request.cost === null ? "unknown" : cost(request.cost)],
      ["Time", duration(reply.duration_ms)],
    ]),
    h(
      "p.rebuilt",
      h("b", "Rebuilt from the journal. "),
      "The instructions and messages are those of this turn, before a hook or the provider's format changed them. ",
      h("a", { href: save, download: `turn-${turn}.json` }, "Save as JSON"),
    ),
    tools(request.tools),
    request.instructions && h("section.sent", h("b", "instructions"), h("div", text(request.instructions))),
    messages(request.messages),
    h("section.sent", h("b", "and its reply"), h("div", reply.message.parts.map(part))),
  ).classList.add("wide");
}

function tools(specs) {
  if (!specs) return h("p.note", "Its tools are not stored, and its agent is not served here");
  const one = ({ name, description, parameters }) =>
    h("section.sent", h("b", printable(name)), h("div", text(description), json(parameters)));
  const label = `${plural(specs.length, "tool")}, as the agent has them today, toolsets left out`;
  return h("details.note", h("summary", label), h("div", specs.map(one)));
}

function messages(all) {
  const draw = ({ role, parts }) => h("section.sent", h("b", role), h("div", parts.map(part)));
  const onclick = () => earlier.replaceWith(h("div", all.slice(0, -LAST).map(draw)));
  const earlier = h("button", { onclick }, `Show ${plural(all.length - LAST, "earlier message")}`);
  return h("div", all.length > LAST && earlier, all.slice(-LAST).map(draw));
}

function part(one) {
  if (one.type === "media") return media(one);
  if (one.type === "tool_call") return code(`${one.name}(${one.arguments ?? "{}"})`);
  if (one.type === "tool_result") return [text(one.content), one.media?.map(media)];
  if (one.type === "reasoning") return h("div.reasoning", text(one.text));
  return one.type === "text" ? text(one.text) : json(one);
}
