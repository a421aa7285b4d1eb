// Users who answer what is asked, or else say something, and whose network sometimes fails.
// Each gives what its client ends up with, and what a client that has just loaded the thread has.
const seeded = (seed) => () => (seed = (seed * 48271) % 2147483647) / 2147483647;
const perhapsDrop = (chance, network) => chance() < 0.25 && setTimeout(() => network.drop(), chance() * 40);
const untilDropped = () => new Promise((resolve) => setTimeout(resolve, 45));

exports.agUi = async ({ url, token, locate, seed, steps }) => {
  const chance = seeded(seed);
  const agent = newAgent(url, token);
  const add = (role, more) => agent.addMessage({ id: crypto.randomUUID(), role, content: `${chance()}`, ...more });
  const run = (resume) => {
    agent.network.requests = [];
    return agent.runAgent({ tools: [{ name: "locate", ...locate }], resume });
  };
  for (let step = 0; step < steps; step++) {
    const { outcome } = agent.events.at(-1) ?? {};
    const resume = agent.pendingInterrupts.map(({ id, reason }) => ({
      interruptId: id,
      status: "resolved",
      payload: reason == "tool_call" ? { approved: chance() < 0.7 } : 5,
    }));
    for (const toolCallId of outcome?.pendingToolCallIds ?? []) if (chance() < 0.8) add("tool", { toolCallId });
    const lastSaid = agent.messages.findLastIndex((one) => one.role == "user");
    if (!outcome || chance() < 0.2) add("user");
    else if (!resume.length && chance() < 0.3) agent.setMessages(agent.messages.slice(0, lastSaid + 1));
    const drops = perhapsDrop(chance, agent.network);
    await run(resume).catch(async (error) => {
      if (!drops && !/409/.test(error.message)) throw error;
      await untilDropped();
      await run(resume).catch(() => {
        agent.setMessages([]);
        return run(agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" })));
      });
    });
    if (drops) await untilDropped();
  }
  const fresh = newAgent(url, token);
  await fresh.runAgent();
  const gist = ({ messages }) => messages.map((one) => [one.toolCallId ?? one.id, one.content ?? ""]).sort();
  return [gist(agent), gist(fresh)];
};

exports.aiSdk = async ({ url, token, locate, seed, steps }) => {
  const chance = seeded(seed);
  const headers = { Authorization: `Bearer ${token}` };
  const load = async () => (await fetch(`${url}/v1/ai-sdk/agent/chat-1`, { headers })).json();
  const isOpen = (part) =>
    part.state == "approval-requested" || (part.state == "input-available" && !part.providerExecuted);
  let chat = newChat(url, token, { tools: { locate } });
  for (let step = 0; step < steps; step++) {
    chat.network.requests = [];
    const parts = chat.lastMessage?.parts ?? [];
    const open = parts.filter(isOpen);
    const drops = perhapsDrop(chance, chat.network);
    if (open.length && chance() < 0.9) {
      const { approval, toolCallId } = open[Math.floor(chance() * open.length)];
      if (approval) await chat.addToolApprovalResponse({ id: approval.id, approved: chance() < 0.7 });
      else await chat.addToolOutput({ toolCallId, output: 5 });
    } else if (open.length || (parts.length && chance() < 0.2)) await chat.regenerate();
    else await chat.sendMessage({ text: `${chance()}` });
    await chat.settled();
    if (drops) {
      await untilDropped();
      chat = newChat(url, token, { tools: { locate }, messages: await load() });
      await chat.resumeStream();
      await chat.settled();
    }
    if (chat.error) throw chat.error;
    const now = chat.lastMessage?.parts ?? [];
    if (now.some((part) => part.state == "approval-responded") && !now.some(isOpen))
      throw new Error(`A decision was never sent: ${JSON.stringify(now)}`);
  }
  await chat.sendMessage();
  await chat.settled();
  // A nested call has a part only while it is asked about, so a page that has just loaded does not have those.
  const isKept = (part) =>
    /^call_/.test(part.toolCallId) && part.output != "Approved." && !/denied|requested/.test(part.state);
  const gist = (messages) =>
    messages
      .flatMap(({ parts }) => parts.filter((part) => part.text || isKept(part)))
      .map((part) => part.text ?? `${part.toolCallId} ${part.state}`)
      .sort();
  return [gist(chat.messages), gist(await load())];
};
