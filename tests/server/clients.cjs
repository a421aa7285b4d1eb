// The real clients, for tests to drive. Each line of input is the body of an async function, and each line of output
// is what it returned or threw.
const { HttpAgent } = require("@ag-ui/client");
const ai = require("ai");

// What is between a client and its server. It can be pointed at another server, and can break its connections.
class Network {
  requests = [];
  breaks = [];

  constructor(url) {
    this.url = url;
  }

  fetch = async (path, init) => {
    if (this.requests.push(init.body && JSON.parse(init.body)) > 20) throw new Error("The client is spinning.");
    const hangUp = new AbortController();
    const response = await fetch(this.url + path, { ...init, signal: AbortSignal.any([init.signal, hangUp.signal]) });
    this.session = response.headers.get("perdure-session") ?? this.session;
    this.breaks.push(() => hangUp.abort(new TypeError("network error")));
    return response;
  };

  drop() {
    this.breaks.splice(0).forEach((hangUp) => hangUp());
  }
}

// What useChat makes, with plain state in place of React's.
class Chat extends ai.AbstractChat {
  constructor({ messages = [], ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: structuredClone,
    };
    super({ ...options, state });
  }
}

const headers = (token) => ({ Authorization: `Bearer ${token}` });

globalThis.ai = ai;
globalThis.randomUsers = require("./random_users.cjs");
globalThis.until = async (check) => {
  for (const start = Date.now(); !check(); await new Promise((resolve) => setTimeout(resolve, 5)))
    if (Date.now() - start > 20000) throw new Error(`It did not happen in time: ${check}`);
};

globalThis.newChat = (url, token, { tools, ...options } = {}) => {
  const network = new Network(url);
  const api = "/v1/ai-sdk/agent";
  const chat = new Chat({
    id: "chat-1",
    transport: new ai.DefaultChatTransport({ api, headers: headers(token), body: { tools }, fetch: network.fetch }),
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
    onToolCall: ({ toolCall }) => void chat.asked.push(toolCall),
    onData: (part) => void chat.data.push(part),
    ...options,
  });
  // The SDK sends by itself, a moment after an answer is given.
  const settled = async () => {
    for (let count; count !== network.requests.length; await new Promise((resolve) => setTimeout(resolve, 20))) {
      count = network.requests.length;
      await until(() => ["ready", "error"].includes(chat.status));
    }
  };
  return Object.assign(chat, { network, settled, asked: [], data: [] });
};

globalThis.newAgent = (url, token, options) => {
  const network = new Network(url);
  const fixed = { url: "/v1/ag-ui/agent", threadId: "thread-1", headers: headers(token), fetch: network.fetch };
  const agent = Object.assign(new HttpAgent({ ...fixed, ...options }), { network, events: [] });
  agent.subscribe({ onRunInitialized: () => void (agent.events = []), onEvent: ({ event }) => void agent.events.push(event) });
  return agent;
};

(async () => {
  const AsyncFunction = (async () => {}).constructor;
  let warnings;
  console.warn = (...words) => warnings.push(words.join(" "));
  console.error = () => {}; // of an error that is also thrown
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const { code, values } = JSON.parse(line);
    warnings = [];
    const outcome = await new AsyncFunction(...Object.keys(values), code)(...Object.values(values)).then(
      (value) => ({ value }),
      (error) => ({ error: error.stack }),
    );
    console.log(JSON.stringify({ ...outcome, warnings }));
  }
})();
