// Signing in, choosing what to show, the theme and the keyboard.

import { get, sessionPath, token } from "./api.js";
import { byId, coalesced, fill, reveal, setTitle } from "./dom.js";
import { Inbox, readAttention } from "./inbox.js";
import { current } from "./routes.js";
import { Runs, Schedules } from "./runs.js";
import { SessionView } from "./session.js";
import * as sidebar from "./sidebar.js";
import { Spend } from "./spend.js";
import { notice, welcome } from "./welcome.js";

const TICK_MS = 2000;
const HIDDEN_TICK_MS = 30_000; // a hidden tab keeps only the count in its title
const PAGES = new Map(Object.entries({ inbox: Inbox, runs: Runs, spend: Spend, schedules: Schedules }));
let served = [];
let view = null;
let shown = 0; // counts calls of `show`, so that a slow answer cannot replace a later one

async function start() {
  try {
    served = (await get("agents")).agents;
  } catch (error) {
    return askForToken(error.status !== 401 ? error.message : token.get() && "That is not this server's token.");
  }
  byId("token").blur(); // or it keeps the keyboard until the next frame, though hidden
  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  byId("token").value = "";
  byId("new").hidden = !served.length;
  byId("sign-out").hidden = !token.get();
  await show();
}

function askForToken(problem) {
  view?.close?.();
  view = null;
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  fill(byId("sign-in-error"), problem);
  byId("token").select();
  byId("token").focus();
}

async function show() {
  const mine = ++shown;
  const { page, session: id, place } = current();
  if (view instanceof SessionView && encodeURIComponent(view.session.id) === id) return view.goTo(place);
  const wasWriting = document.activeElement.id === "message";
  view?.close?.();
  view = PAGES.has(page) ? new (PAGES.get(page))() : null;
  for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
  setTitle({ subject: view?.element.querySelector("h1").textContent ?? "" });
  byId("app").dataset.showing = location.hash ? "session" : "list";
  for (const link of byId("pages").children) link.ariaCurrent = link.hash === `#/${page}` ? "page" : null;
  sidebar.draw();
  tick();
  if (!id) {
    fill(byId("view"), view?.element ?? welcome(served));
    return page === "new" && byId("message")?.focus();
  }
  try {
    const session = await get(sessionPath(decodeURIComponent(id)));
    if (mine !== shown) return;
    view = new SessionView(session, served, refreshLists);
    fill(byId("view"), view.element);
    view.goTo(place);
    if (wasWriting) byId("message")?.focus();
  } catch (error) {
    if (mine === shown) fill(byId("view"), notice("This session cannot be shown", error.message));
  }
}

const recount = coalesced(() => readAttention().catch(() => {}));

function refreshLists() {
  sidebar.refresh();
  if (!(view instanceof Inbox)) recount();
}

function tick() {
  refreshLists();
  view?.tick();
}

function newSession() {
  if (!served.length) return;
  location.hash = "/new";
  byId("message")?.focus();
}

function nextAsk() {
  const all = [...document.querySelectorAll(".ask")].filter(
    (ask) => !ask.closest("[inert]") && (ask.checkVisibility() || ask.closest(".call")),
  );
  const isLater = (ask) => document.activeElement.compareDocumentPosition(ask) & Node.DOCUMENT_POSITION_FOLLOWING;
  reveal(all.find(isLater) ?? all[0]); // only goes there: one stray key must never approve a call
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

const SHORTCUTS = {
  j: () => sidebar.move(1),
  k: () => sidebar.move(-1),
  n: newSession,
  i: () => byId("message")?.focus(),
  a: nextAsk,
  f: () => view?.nextFailure?.(),
  u: () => (location.hash = "/inbox"),
  "/": () => byId("search").focus(),
  "?": () => byId("keys").showModal(),
};

addEventListener("keydown", (event) => {
  if (byId("app").hidden || document.querySelector("dialog[open]") || event.isComposing) return;
  const isTyping = event.target.matches("input, textarea, select");
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (event.key === "." && !event.altKey && byId("stop")?.hidden === false) byId("stop").click();
  } else if (isTyping) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    event.preventDefault();
    SHORTCUTS[event.key]();
  }
});
addEventListener("hashchange", () => byId("app").hidden || show());
addEventListener("unreachable", ({ detail: reachedAt }) => {
  byId("reached-at").textContent = new Date(reachedAt).toLocaleTimeString();
  byId("offline").hidden = false;
});
addEventListener("reachable", () => {
  byId("offline").hidden = true;
  if (!view && current().session && !byId("app").hidden) show();
});
addEventListener("unauthorized", () => byId("app").hidden || askForToken("The server no longer accepts the token."));
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  start();
});
byId("sign-out").addEventListener("click", () => {
  token.forget();
  location.reload();
});
byId("new").addEventListener("click", newSession);
byId("show-keys").addEventListener("click", SHORTCUTS["?"]);
byId("close-keys").addEventListener("click", () => byId("keys").close());
byId("theme").addEventListener("click", () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  localStorage.setItem("perdure-theme", document.documentElement.dataset.theme);
});

const system = matchMedia("(prefers-color-scheme: dark)");
const followSystem = () => setTheme(localStorage.getItem("perdure-theme") ?? (system.matches ? "dark" : "light"));
system.addEventListener("change", followSystem);
followSystem();
setInterval(() => {
  if (!document.hidden && !byId("app").hidden) tick();
}, TICK_MS);
setInterval(() => document.hidden && !byId("app").hidden && recount(), HIDDEN_TICK_MS);
start();
