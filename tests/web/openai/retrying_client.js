// A chat in a real JavaScript client, on its default settings. It answers each line of input with a line of JSON.
import { createInterface } from "node:readline";

const [library, url, apiKey] = process.argv.slice(2);
const baseURL = `${url}/v1`;

async function aiSdk(api) {
  const [{ createOpenAI }, { generateText }] = await Promise.all([import("@ai-sdk/openai"), import("ai")]);
  const model = createOpenAI({ baseURL, apiKey })[api]("default");
  return async (messages) => (await generateText({ model, messages })).text;
}

async function langChain() {
  const { ChatOpenAI } = await import("@langchain/openai");
  const model = new ChatOpenAI({ model: "default", apiKey, configuration: { baseURL } });
  return async (messages) => (await model.invoke(messages)).content;
}

const ask = await { "ai-chat": () => aiSdk("chat"), "ai-responses": () => aiSdk("responses"), langchain: langChain }[library]();
for await (const line of createInterface({ input: process.stdin })) {
  const answer = await ask(JSON.parse(line)).then(
    (reply) => ({ reply }),
    (error) => ({ error: String(error) }),
  );
  console.log(JSON.stringify(answer));
}
