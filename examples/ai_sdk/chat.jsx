import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { createRoot } from "react-dom/client";

const api = "/agents/v1/ai-sdk/diary";
const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
const id = (sessionStorage.chat ??= crypto.randomUUID());
const tools = { time_zone: { description: "The user's time zone." } };
const transport = new DefaultChatTransport({ api, headers, body: { tools } });

function Chat({ history }) {
  const chat = useChat({
    id,
    transport,
    messages: history,
    resume: true,
    onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
      const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
      if (toolName === "time_zone") chat.addToolOutput({ tool: toolName, toolCallId, output });
    },
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithToolCalls(state) || lastAssistantMessageIsCompleteWithApprovalResponses(state),
  });

  function show(part, key) {
    if (part.type === "text" && !part.providerMetadata?.perdure?.discarded) return <p key={key}>{part.text}</p>;
    if (!isToolUIPart(part)) return null;
    const decide = (approved) => () => chat.addToolApprovalResponse({ id: part.approval.id, approved });
    return (
      <p key={key}>
        <code>{`${getToolName(part)} ${JSON.stringify(part.input)}`}</code> {JSON.stringify(part.output)}
        {part.state === "approval-requested" && <button type="button" onClick={decide(true)}>Allow</button>}
        {part.state === "approval-requested" && <button type="button" onClick={decide(false)}>Deny</button>}
      </p>
    );
  }

  return (
    <form action={(form) => void chat.sendMessage({ text: form.get("text") })}>
      {chat.messages.map(({ id, role, parts }) => (
        <section key={id}>
          <b>{role}</b>
          {parts.map(show)}
        </section>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <input name="text" aria-label="Message" required autoFocus />
    </form>
  );
}

fetch(`${api}/${id}`, { headers })
  .then((response) => (response.ok ? response.json() : []))
  .then((history) => createRoot(document.querySelector("main")).render(<Chat history={history} />));
