// Takes the steps that it is given with the real client, and prints its state after each.

import { HttpAgent } from "@ag-ui/client";

const [url, token, steps] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };
const connect = (initialMessages) => new HttpAgent({ url: `${url}/api/v1/ag-ui`, headers, threadId: "mine", initialMessages });
const tools = [{ name: "locate", description: "Where the user is", parameters: { type: "object", properties: {} } }];
let agent = connect([]);
let error, outcome, count = 0;
console.error = console.warn = () => {};

const run = (options = {}, subscriber = {}) =>
  agent.runAgent({ tools, ...options }, {
    onRunErrorEvent: ({ event }) => void (error = event.code),
    onRunFinishedEvent: ({ event }) => void (outcome = event.outcome),
    ...subscriber,
  });
const add = (message) => agent.addMessage({ id: `m${++count}`, ...message });
const decisions = (approved) => outcome.interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved } }));
const ACTIONS = {
  send: (content) => (add({ role: "user", content }), run()),
  async sendAndDrop(content) {
    add({ role: "user", content });
    await run({}, { onTextMessageContentEvent: () => void agent.abortRun() }).catch(() => {});
  },
  run: () => run(),
  result: (content) => (add({ role: "tool", toolCallId: outcome.pendingToolCallIds[0], content }), run()),
  decide: (approved) => run({ resume: decisions(approved) }),
  writeInstead: (content) => (add({ role: "user", content }), run({ resume: decisions(false) })),
  edit(content) {
    const index = agent.messages.findLastIndex((it) => it.role === "user");
    agent.setMessages([...agent.messages.slice(0, index), { ...agent.messages[index], ...(content && { content }) }]);
    return run();
  },
  async reload() {
    const page = await (await fetch(`${url}/api/v1/ag-ui/threads/mine/messages`, { headers })).json();
    [agent, outcome] = [connect(page.items), { interrupts: page.interrupts }];
  },
};

for (const [action, argument] of JSON.parse(steps)) {
  error = null;
  await ACTIONS[action](argument).catch((it) => (error ??= it.message));
  console.log(JSON.stringify({ messages: agent.messages, error, outcome }));
}
