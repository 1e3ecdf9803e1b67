// Runs the steps in argv against chatsvc with the real AI SDK, and prints the chat's state after each.
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
  validateUIMessages,
} from "ai";

const [url, token, givenId, body, steps] = process.argv.slice(2);
const api = `${url}/api/v1/ai-sdk/chat`;
const headers = { Authorization: `Bearer ${token}` };

function open(id, messages) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
    snapshot: structuredClone,
  };
  return new (class extends AbstractChat {})({
    id,
    state,
    transport: new DefaultChatTransport({ api, headers, body: JSON.parse(body) }),
    onFinish: () => finished++,
    sendAutomaticallyWhen: (chat) =>
      lastAssistantMessageIsCompleteWithToolCalls(chat) || lastAssistantMessageIsCompleteWithApprovalResponses(chat),
  });
}

const textOf = (message) => message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
const partIn = (state) => chat.lastMessage.parts.find((part) => part.state === state);

async function until(isTrue) {
  while (!isTrue()) await new Promise((go) => setTimeout(go, 10));
}

const shown = (text) => until(() => chat.lastMessage && textOf(chat.lastMessage) === text);

async function andTheNextRequest(answer) {
  const before = finished;
  await answer();
  await until(() => finished > before);
}

let finished = 0;
let chat = open(givenId || undefined, []); // with no ID, the SDK makes one up
const actions = {
  send: (text, files) => chat.sendMessage({ text, files }),
  edit: (index, text) => chat.sendMessage({ text, messageId: chat.messages[index].id }),
  regenerate: (index) => chat.regenerate(index === undefined ? {} : { messageId: chat.messages[index].id }),
  resume: () => chat.resumeStream(),
  approve: (approved) =>
    andTheNextRequest(() => chat.addToolApprovalResponse({ id: partIn("approval-requested").approval.id, approved })),
  output: (output) =>
    andTheNextRequest(() => chat.addToolOutput({ toolCallId: partIn("input-available").toolCallId, output })),
  async sendAndStop(text, seen) {
    chat.sendMessage({ text });
    await shown(seen);
    await chat.stop();
  },
  async resumeAndCancel(seen) {
    const resumed = chat.resumeStream();
    await shown(seen);
    const { sessionId, turn } = chat.lastMessage.metadata;
    await fetch(`${url}/api/v1/sessions/${sessionId}/turns/${turn}/cancel`, { method: "POST", headers });
    await resumed;
  },
  async reload() {
    const { items } = await (await fetch(`${api}/${chat.id}/messages`, { headers })).json();
    chat = open(chat.id, items.length ? await validateUIMessages({ messages: items }) : []);
  },
};

for (const [name, ...values] of JSON.parse(steps)) {
  await actions[name](...values);
  const parts = chat.messages.map((message) => message.parts.filter((part) => part.type !== "step-start"));
  console.log(JSON.stringify({ texts: chat.messages.map(textOf), parts, error: chat.error?.message ?? null }));
}
