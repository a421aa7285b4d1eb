// The page on which a session is started.

import { newKey, post, sessionPath } from "./api.js";
import { Composer } from "./composer.js";
import { fill, h, select } from "./dom.js";
import { open } from "./routes.js";
import { startForm } from "./workflow.js";

export const notice = (title, words, ...more) =>
  h("div.welcome", h("a.back", { href: "#" }, "Sessions"), h("h1", title), h("p", words), more);

export function welcome(served) {
  if (!served.length)
    return notice("Choose a session", "Read it as it runs, decide on its calls, steer it or fork it.");
  const choice = select(
    "Agent",
    served.map(({ name, kind }) => [name, kind === "workflow" ? `${name} (workflow)` : name]),
  );
  const sessionKey = newKey(); // so that arguments which are refused leave no session each
  const send = async (input, key) => {
    const { id } = await post("sessions", { agent: choice.value }, sessionKey);
    await post(sessionPath(id, "runs"), { input }, key);
    open(id);
  };
  const [composer, box] = [new Composer("", { send }), h("div")];
  const draw = () => {
    const chosen = served[choice.selectedIndex];
    composer.show({ agent: chosen.name }, true);
    fill(box, chosen.kind === "workflow" ? startForm(chosen, send) : composer.element);
  };
  choice.addEventListener("change", draw);
  draw();
  const words = "It is stored as it goes, and runs on if you close this page.";
  return notice("Start a session", words, (served.length > 1 || served[0].kind === "workflow") && choice, box);
}
