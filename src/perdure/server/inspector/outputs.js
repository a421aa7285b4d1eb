// Each output model, drawn as what it is.

import { fill, h } from "./dom.js";
import { exact, parseJson, printable } from "./format.js";

const FIRST_CHARACTERS = 20_000;
const FIRST_ROWS = 200;
const DEEPEST = 40;

const DRAWERS = {
  text: ({ content }) => text(content),
  code: ({ content, language }) => code(content, language),
  table,
  file_list: tree,
  media: (file) => media({ ...file, data: file.base64_data }),
  error,
  group: ({ items }) => h("div.group", items.map(drawOutput)),
};

/** A user's own model may have any shape, even under a built-in's name. What cannot be drawn is shown as JSON. */
export function drawOutput(output) {
  try {
    if (Object.hasOwn(DRAWERS, output.type)) return DRAWERS[output.type](output);
  } catch {}
  return json(output);
}

/** Draws the first `first` of `items`, and the rest on request. */
function inPart(items, first, noun, draw) {
  if (items.length <= first) return draw(items);
  const showAll = () => fill(box, draw(items)).focus();
  const more = h("button.quiet", { onclick: showAll }, `Show all ${exact(items.length)} ${noun}`);
  const box = h("div", { tabindex: -1 }, draw(items.slice(0, first)), more);
  return box;
}

export const text = (content) =>
  inPart(content, FIRST_CHARACTERS, "characters", (part) => h("pre.text", printable(part)));
export const json = (value) => code(JSON.stringify(value), "json");

export function code(content, language = "") {
  const source = printable(language === "json" ? indented(content) : content).replace(/\n$/, "");
  const draw = (part) => h("pre.code", { "data-language": language }, h("code", colour(part, language)));
  return inPart(source, FIRST_CHARACTERS, "characters", draw);
}

function indented(content) {
  try {
    return content.length > 80 && !content.includes("\n") ? JSON.stringify(parseJson(content), null, 2) : content;
  } catch {
    return content;
  }
}

const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default del do done elif else end enum esac except
  export extends false False fi finally fn for from func function if impl import in interface is lambda let match mut
  new nil None not null or package pass pub raise return select static struct switch then throw true True try type use
  var where while with yield AND AS BY FROM GROUP INSERT JOIN ON ORDER SELECT SET UPDATE WHERE`.split(/\s+/),
);
const HASH_COMMENTS = /^(py|python3?|ruby|rb|(ba|z)?sh|shell|ya?ml|toml|perl|r|make(file)?|docker(file)?|ini)$/;
const UNCOLOURED = /^(|text|plain|markdown|md|rst|csv|console)$/;

/** A rough colouring that suits most languages. Every pattern always matches to its end, so it takes linear time. */
function colour(source, language) {
  if (language === "diff") {
    const kinds = { "+": "span.added", "-": "span.removed", "@": "span.comment" };
    return source.split("\n").map((line) => h(`${kinds[line[0]] ?? "span"}.line`, `${line}\n`));
  }
  if (UNCOLOURED.test(language) || source.length > FIRST_CHARACTERS) return source;
  const comment = HASH_COMMENTS.test(language) ? /#.*/ : language === "sql" ? /--.*/ : /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
  const string = /"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?/;
  const tokens = new RegExp(`(${comment.source}|${string.source}|\\w+)`);
  return source.split(tokens).map((piece, index) => {
    if (index % 2 === 0) return piece;
    if (/^["']/.test(piece)) return h("span.string", piece);
    if (/^\d/.test(piece)) return h("span.number", piece);
    if (/^\W/.test(piece)) return h("span.comment", piece);
    return KEYWORDS.has(piece) ? h("span.keyword", piece) : piece;
  });
}

export function table({ headers, rows }) {
  const isNumber = (cell) => /^[-+−]?[$€£]?\d[\d,.]*%?$/.test(cell);
  const numeric = headers.map((_, column) => rows.every((row) => !row[column] || isNumber(row[column])));
  const cells = (tag, row) => row.map((cell, at) => h(numeric[at] ? `${tag}.numeric` : tag, printable(cell)));
  const head = () => headers.length > 0 && h("thead", h("tr", cells("th", headers)));
  const body = (shown) =>
    h(
      "tbody",
      shown.map((row) => h("tr", cells("td", row))),
    );
  const draw = (shown) => h("div.table", h("table", head(), body(shown)), !rows.length && h("p.hint", "No rows."));
  return inPart(rows, FIRST_ROWS, "rows", draw);
}

function tree({ items }) {
  return items.length
    ? inPart(items, FIRST_ROWS, "files", (shown) => h("div.tree", branch(nest(shown))))
    : text("(no files)");
}

function nest(items) {
  const top = { children: new Map() };
  for (const { name, path, type } of items) {
    const steps = path.split("/").filter((step, at) => step !== "." && (step || (at === 0 && path)));
    if (steps.length > DEEPEST) steps.push(steps.splice(DEEPEST).join("/"));
    let node = top;
    for (const step of steps.length ? steps : [name]) {
      if (!node.children.has(step)) node.children.set(step, { type: "directory", children: new Map() });
      node = node.children.get(step);
    }
    Object.assign(node, { type, isListed: true });
  }
  return top;
}

function branch(parent) {
  const entries = [...parent.children].map(([name, node]) => {
    while (!node.isListed && node.children.size === 1) {
      const [[next, only]] = node.children;
      if (only.type !== "directory") break;
      [name, node] = [`${name}/${next}`, only];
    }
    const label = printable(name).replaceAll("\n", "\\n") + ({ directory: "/", symlink: "@" }[node.type] ?? "");
    return h("li", h("span", { "data-type": node.type }, label), node.children.size > 0 && branch(node));
  });
  return h("ul", entries);
}

/** Only bytes that are here are shown. An address stays text, since fetching it would tell its owner. */
export function media({ media_type: type, data, url, filename }) {
  const name = printable(filename ?? type);
  if (!data) return h("p.hint", printable(`${name}: ${url ?? "empty"}`));
  const source = `data:${type};base64,${data}`;
  if (/^image\/(png|jpeg|gif|webp|avif|bmp)$/.test(type)) {
    return h("figure", h("img", { src: source, alt: name }), h("figcaption", name));
  }
  if (/^audio\/[\w-]+$/.test(type))
    return h("figure", h("audio", { src: source, controls: true }), h("figcaption", name));
  const href = `data:application/octet-stream;base64,${data}`;
  return h("figure", h("a", { href, download: filename ?? "file" }, `Download ${name}`));
}

function error({ error_type: type, message, context }) {
  return h("div.error", h("strong", printable(type)), text(message), context && fields(context));
}

/** An object's keys and values, with strings as they are rather than as JSON. */
export function fields(object) {
  const row = ([key, value]) => [
    h("dt", printable(key)),
    h("dd", typeof value === "string" ? text(value || '""') : json(value)),
  ];
  return h("dl.fields", Object.entries(object).map(row));
}

/** Any JSON, in the form that reads best. */
export function valueOf(value) {
  if (typeof value === "string") return text(value);
  return value?.constructor === Object && Object.keys(value).length ? fields(value) : json(value);
}
