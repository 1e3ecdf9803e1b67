// Runs the steps in argv against chatsvc with the real AI SDK, and prints the chat's state after each.
import { AbstractChat, DefaultChatTransport } from "ai";

const [url, token, id, steps] = process.argv.slice(2);
const api = `${url}/api/v1/ai-sdk/chat`;
const headers = { Authorization: `Bearer ${token}` };

function open(messages) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
    snapshot: structuredClone,
  };
  return new (class extends AbstractChat {})({ id, state, transport: new DefaultChatTransport({ api, headers }) });
}

const textOf = (message) => message.parts.map((part) => part.text ?? "").join("");

async function until(text) {
  while (!chat.lastMessage || textOf(chat.lastMessage) !== text) await new Promise((go) => setTimeout(go, 10));
}

let chat = open([]);
const actions = {
  send: (text) => chat.sendMessage({ text }),
  edit: (index, text) => chat.sendMessage({ text, messageId: chat.messages[index].id }),
  regenerate: (index) => chat.regenerate(index === undefined ? {} : { messageId: chat.messages[index].id }),
  resume: () => chat.resumeStream(),
  async sendAndStop(text, seen) {
    chat.sendMessage({ text });
    await until(seen);
    await chat.stop();
  },
  async resumeAndCancel(seen) {
    const resumed = chat.resumeStream();
    await until(seen);
    await fetch(`${url}/api/v1/sessions/${id}/turns/${chat.lastMessage.metadata.turn}/cancel`, { method: "POST", headers });
    await resumed;
  },
  async reload() {
    chat = open((await (await fetch(`${api}/${id}/messages`, { headers })).json()).items);
  },
};

for (const [name, ...values] of JSON.parse(steps)) {
  await actions[name](...values);
  console.log(JSON.stringify({ texts: chat.messages.map(textOf), error: chat.error?.message ?? null }));
}
