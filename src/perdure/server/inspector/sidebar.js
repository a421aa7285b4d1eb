// The list of sessions, and the search through all of them.

import { get, list as listAll } from "./api.js";
import { badge, byId, coalesced, fill, h, hasChanged } from "./dom.js";
import { ago, cost, count, plural, printable } from "./format.js";
import { current, hashOf } from "./routes.js";

const PAGE = 50;
const TYPING_MS = 200;
const list = byId("sessions");
let sessions = [];
let wanted = PAGE;
let links = new Map();
let search = null; // its text, and how far it has got

export const refresh = coalesced(async () => {
  if (search) return;
  try {
    const page = await listAll("sessions", { status: byId("status").value }, wanted);
    if (!search) show(page.items, page.hasMore, page.items.length ? "" : "No sessions.");
  } catch {} // the list stays as it was until the next tick
});

/** The server answers for a part of the store at a time, newest first, so what it has found is shown as it goes. */
async function searchOn(mine) {
  try {
    while (search === mine && !mine.isOver && mine.found.length < wanted) {
      show(mine.found, false, "Searching…");
      const page = await get("inspector/search", { text: mine.text, status: byId("status").value, after: mine.after });
      Object.assign(mine, { found: [...mine.found, ...page.sessions], after: page.next, isOver: page.next === null });
    }
    const outcome = mine.found.length ? `${plural(mine.found.length, "session")} in all.` : "Nothing matches.";
    if (search === mine) show(mine.found, !mine.isOver, mine.isOver ? outcome : "");
  } catch (error) {
    if (search === mine) show(mine.found, true, error.message);
  }
}

function restart(delay) {
  const text = byId("search").value.trim();
  const mine = (search = text ? { text, found: [], after: null, isOver: false } : null);
  wanted = PAGE;
  setTimeout(() => (mine ? searchOn(mine) : refresh()), delay);
}

function show(found, hasMore, words) {
  sessions = found;
  byId("more").hidden = !hasMore;
  byId("list-state").textContent = words;
  draw();
}

/** Rows are kept and changed in place, so that a refresh never takes the keyboard's focus away. */
export function draw() {
  links = new Map(sessions.map((session) => [session.id, row(session)]));
  const items = new Set([...links.values()].map((link) => link.parentElement));
  for (const item of [...list.children]) if (!items.has(item)) item.remove();
  [...items].forEach((item, at) => list.children[at] !== item && list.insertBefore(item, list.children[at] ?? null));

  const open = [...links.values()].find(isOpen);
  for (const [at, link] of [...links.values()].entries()) {
    link.ariaCurrent = link === open ? "page" : null;
    link.tabIndex = link === open || (!open && at === 0) ? 0 : -1;
  }
}

const isOpen = (link) => link.hash.split("?")[0] === `#${current().session}`;

function row({ id, title, agent, status, total_tokens: tokens, cost: dollars, updated_ms: updated, match }) {
  const link = links.get(id) ?? h("li", h("a")).firstChild;
  const facts = [tokens ? `${count(tokens)} tokens` : agent, dollars > 0 && cost(dollars)].filter(Boolean).join(" · ");
  if (hasChanged(link, [title, status, facts, ago(updated), match])) {
    const name = h("b", { dir: "auto", title: `${agent}: ${title || id}` }, title || id);
    const [before, found, after] = match?.around.map(printable) ?? [];
    link.href = match ? hashOf(match.session, { at: match.seq }) : hashOf(id);
    fill(
      link,
      h("span", name, h("time", ago(updated))),
      match && h("p.match", before, h("mark", found), after),
      h("span", badge(status), h("span.facts", facts)),
    );
  }
  return link;
}

/** Open the session `by` rows down. */
export function move(by) {
  const all = [...links.values()];
  const next = all[all.findIndex(isOpen) + by];
  next?.focus();
  next?.click();
}

byId("search").addEventListener("input", () => restart(TYPING_MS));
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && list.querySelector("a")?.click());
byId("status").addEventListener("change", () => restart(0));
byId("more").addEventListener("click", () => {
  wanted = sessions.length + PAGE;
  if (search) searchOn(search);
  else refresh();
});
list.addEventListener("keydown", (event) => {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by) return;
  event.preventDefault();
  move(by);
});
