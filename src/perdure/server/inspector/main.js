// Signing in, choosing what to show, the theme and the keyboard.

import { get, post, sessionPath, token } from "./api.js";
import { Composer } from "./composer.js";
import { byId, fill, h, reveal } from "./dom.js";
import { open, SessionView } from "./session.js";
import * as sidebar from "./sidebar.js";

const TICK_MS = 2000;
let agents = [];
let view = null;
let shown = 0; // counts calls of `show`, so that a slow answer cannot replace a later one

async function start() {
  try {
    agents = (await get("models")).data.map((model) => model.id);
  } catch (error) {
    return askForToken(error.status !== 401 ? error.message : token.get() && "That is not this server's token.");
  }
  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  byId("token").value = "";
  byId("new").hidden = !agents.length;
  byId("sign-out").hidden = !token.get();
  await show();
}

function askForToken(problem) {
  view?.close();
  view = null;
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  fill(byId("sign-in-error"), problem);
  byId("token").select();
  byId("token").focus();
}

async function show() {
  const mine = ++shown;
  const wasWriting = document.activeElement.id === "message";
  view?.close();
  view = null;
  document.title = "perdure";
  byId("app").dataset.showing = location.hash ? "session" : "list";
  sidebar.draw();
  sidebar.refresh();
  if (!location.hash || location.hash === "#/new") return showWelcome();
  try {
    const session = await get(sessionPath(decodeURIComponent(location.hash.slice(1))));
    if (mine !== shown) return;
    view = new SessionView(session, agents, sidebar.refresh);
    fill(byId("view"), view.element);
    if (wasWriting) byId("message")?.focus();
  } catch (error) {
    if (mine === shown) fill(byId("view"), welcome("This session cannot be shown", error.message));
  }
}

const welcome = (title, words, ...more) =>
  h("div.welcome", h("a.back", { href: "#" }, "Sessions"), h("h1", title), h("p", words), more);

function showWelcome() {
  if (!agents.length) {
    return fill(
      byId("view"),
      welcome("Choose a session", "Read it as it runs, decide on its calls, steer it or fork it."),
    );
  }
  const choice = h(
    "select",
    { "aria-label": "Agent", hidden: agents.length === 1 },
    agents.map((name) => new Option(name, name)),
  );
  const send = async (input, key) => {
    const { id } = await post("sessions", { agent: choice.value }, key);
    await post(sessionPath(id, "runs"), { input }, key);
    open(id);
  };
  const composer = new Composer("", { send }, choice);
  choice.addEventListener("change", () => composer.show({ agent: choice.value }, true));
  composer.show({ agent: choice.value }, true);
  fill(
    byId("view"),
    welcome("Start a session", "It is stored as it goes, and runs on if you close this page.", composer.element),
  );
  if (location.hash) composer.field.focus();
}

function newSession() {
  if (!agents.length) return;
  location.hash = "/new";
  byId("message")?.focus();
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
  a: () => reveal(document.querySelector(".approval")), // only goes there: one stray key must never approve a call
  "/": () => byId("search").focus(),
  "?": () => byId("keys").showModal(),
};

addEventListener("keydown", (event) => {
  if (byId("app").hidden || byId("keys").open || event.isComposing) return;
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
  if (document.hidden || byId("app").hidden) return;
  sidebar.refresh();
  view?.tick();
}, TICK_MS);
start();
