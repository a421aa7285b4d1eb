// Plays a list of turns with the official AG-UI client, and prints what the client holds after each.
// A turn is {say: content} or {answer: payload}, which answers every open interrupt.
const { HttpAgent } = require("@ag-ui/client");

async function main(url, token, turns) {
  const agent = new HttpAgent({ url, threadId: "thread-1", headers: { Authorization: `Bearer ${token}` } });
  let interrupts = [];
  for (const [number, turn] of JSON.parse(turns).entries()) {
    if (turn.say) agent.addMessage({ id: `message-${number}`, role: "user", content: turn.say });
    const resume =
      turn.answer && interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: turn.answer }));
    let last;
    await agent.runAgent({ resume }, { onEvent: ({ event }) => void (last = event) });
    interrupts = last.outcome?.interrupts ?? [];
    console.log(JSON.stringify({ last, messages: agent.messages }));
  }
}

main(...process.argv.slice(2));
