// Takes a tool call, a second turn and a structured reply through @ai-sdk/openai, and prints the two answers.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, apiKey, kind, streamed] = process.argv.slice(2);
const provider = createOpenAI({ baseURL: `${url}/v1`, apiKey });
const model = kind === "chat" ? provider.chat("default") : provider("default");
const providerOptions = { openai: kind === "unstored" ? { store: false } : {} };
const ask = (options) => (streamed === "True" ? streamText : generateText)({ model, providerOptions, ...options });

const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string(), notify: z.email().optional() }),
  execute: ({ city }) => ({ sky: `sunny in ${city}` }),
});
const messages = [{ role: "user", content: "Weather in Oslo?" }];
const first = await ask({ messages, tools: { weather }, stopWhen: stepCountIs(3) });
messages.push(...(await first.responseMessages), { role: "user", content: "As JSON?" });
const second = await ask({ messages, output: Output.object({ schema: z.object({ city: z.string() }) }) });
console.log(JSON.stringify([await first.text, await second.output]));
