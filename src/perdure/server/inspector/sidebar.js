// The list of sessions.

import { listSessions } from "./api.js";
import { badge, byId, coalesced, fill, h, hasChanged } from "./dom.js";
import { ago, cost, count } from "./format.js";

const PAGE = 50;
const list = byId("sessions");
let sessions = [];
let wanted = PAGE;
let links = new Map();

export const refresh = coalesced(async () => {
  try {
    const page = await listSessions({ status: byId("status").value }, wanted);
    sessions = page.sessions;
    byId("more").hidden = !page.hasMore;
    draw();
  } catch {} // the list stays as it was until the next tick
});

/** Rows are kept and changed in place, so that a refresh never takes the keyboard's focus away. */
export function draw() {
  const words = byId("search").value.trim().toLowerCase();
  const matches = ({ id, title, agent, metadata }) =>
    [id, title, agent, JSON.stringify(metadata)].some((text) => text.toLowerCase().includes(words));
  links = new Map(sessions.filter(matches).map((session) => [session.id, row(session)]));
  const items = new Set([...links.values()].map((link) => link.parentElement));
  for (const item of [...list.children]) if (!items.has(item)) item.remove();
  [...items].forEach((item, at) => list.children[at] !== item && list.insertBefore(item, list.children[at] ?? null));

  const current = [...links.values()].find((link) => link.hash === location.hash);
  for (const [at, link] of [...links.values()].entries()) {
    link.ariaCurrent = link === current ? "page" : null;
    link.tabIndex = link === current || (!current && at === 0) ? 0 : -1;
  }
  byId("no-sessions").hidden = links.size > 0;
}

function row({ id, title, agent, status, total_tokens: tokens, cost: dollars, updated_ms: updated }) {
  const link = links.get(id) ?? h("li", h("a", { href: `#${encodeURIComponent(id)}` })).firstChild;
  const facts = [`${count(tokens)} tokens`, dollars > 0 && cost(dollars)].filter(Boolean).join(" · ");
  if (hasChanged(link, [title, status, facts, ago(updated)])) {
    const name = h("b", { dir: "auto", title: `${agent}: ${title || id}` }, title || id);
    fill(link, h("span", name, h("time", ago(updated))), h("span", badge(status), h("span.facts", facts)));
  }
  return link;
}

/** Open the session `by` rows down. */
export function move(by) {
  const all = [...links.values()];
  const next = all[all.findIndex((link) => link.hash === location.hash) + by];
  next?.focus();
  next?.click();
}

byId("search").addEventListener("input", draw);
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && list.querySelector("a")?.click());
byId("status").addEventListener("change", refresh);
byId("more").addEventListener("click", () => {
  wanted += PAGE;
  refresh();
});
list.addEventListener("keydown", (event) => {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by) return;
  event.preventDefault();
  move(by);
});
