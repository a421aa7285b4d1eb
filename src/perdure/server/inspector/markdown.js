// Markdown, built from the tokens that the server's parser gives. A text is shown as written until they come.

import { post } from "./api.js";
import { coalesced, fill, h } from "./dom.js";
import { code } from "./outputs.js";

const [MOST_TEXTS, MOST_CHARACTERS] = [200, 100_000]; // in one request
const STREAM_MS = 300; // between two readings of a reply that is still coming
const MAY_BE_MARKED = /[*_`~[<|#>\\&]|^\s*([-+=]|\d+[.)])|^ {4}/m;
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code thead tbody tr th td".split(" "));
const unread = new Map(); // elements that are in view, with their text

export function prose(content) {
  const element = h("div.prose", { dir: "auto" }, content.trim());
  if (needsParsing(content)) inView.observe(element);
  return element.firstChild && element;
}

const needsParsing = (content) => content.length <= MOST_CHARACTERS && MAY_BE_MARKED.test(content);
const parse = (texts) => post("inspector/markdown", { texts });

const inView = new IntersectionObserver(
  (changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting)) {
      inView.unobserve(target);
      unread.set(target, target.textContent);
    }
    drawUnread();
  },
  { scrollMargin: "1500px" },
);

const drawUnread = coalesced(async () => {
  while (unread.size) {
    let size = 0;
    const batch = [...unread].filter(([, text], at) => at < MOST_TEXTS && (size += text.length) <= MOST_CHARACTERS);
    const trees = await parse(batch.map(([, text]) => text)).catch((error) => (error.status < 500 ? [] : null));
    if (!trees) return; // until the server is back
    for (const [at, [element]] of batch.entries()) {
      unread.delete(element);
      if (trees[at]) fill(element, trees[at].map(draw)).classList.add("markdown");
    }
  }
});
addEventListener("reachable", drawUnread);

/** A reply as it arrives. Its whole lines are drawn as Markdown, and the last as it is. */
export class StreamedProse {
  #content = "";
  #drawn = h("div.markdown");
  #drawnLength = 0;
  #rest = h("span");
  element = h("div.prose.streaming", { dir: "auto" }, this.#drawn, this.#rest);

  append(more) {
    this.#content += more;
    this.#rest.append(more);
    if (more.includes("\n") && needsParsing(this.#content)) this.#redraw();
  }

  #redraw = coalesced(async () => {
    const lines = this.#content.slice(0, this.#content.lastIndexOf("\n") + 1);
    if (lines.length === this.#drawnLength || !this.element.isConnected) return;
    const [tree] = await parse([lines]).catch(() => []);
    if (!tree) return;
    this.#drawnLength = lines.length;
    fill(this.#drawn, tree.map(draw));
    fill(this.#rest, this.#content.slice(lines.length));
    await new Promise((go) => setTimeout(go, STREAM_MS));
  });
}

function draw(node) {
  if (typeof node === "string") return node;
  const { type, tag, attrs, children } = node;
  if (type === "fence" || type === "code_block") return code(children.join(""), attrs.info.trim().split(" ")[0]);
  const inside = children.map(draw);
  if (type === "link") return link(attrs, inside);
  if (type === "image") return h("span.address", `[image: ${children.join("")}, ${attrs.src}]`);
  if (type === "table") return h("div.table", h("table", inside));
  if (attrs.tight || !TAGS.has(tag)) return inside;
  const textAlign = /^text-align:(\w+)$/.exec(attrs.style ?? "")?.[1] ?? "";
  return h(tag, { start: attrs.start, style: { textAlign } }, inside);
}

/** Only an address on the web can be followed, and where it leads is never hidden behind its words. */
function link({ href, title }, words) {
  const url = URL.parse(href);
  if (!["http:", "https:"].includes(url?.protocol)) return [words, h("span.address", ` (${href})`)];
  const anchor = h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, words);
  const unsaid = [anchor.textContent !== href && url.host, title].filter(Boolean).join(": ");
  return [anchor, unsaid && h("span.address", ` (${unsaid})`)];
}
