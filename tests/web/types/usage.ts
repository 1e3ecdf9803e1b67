// Compiles only if the generated types suit the main calls, and client.d.ts agrees with them.
import createClient from "openapi-fetch";

import type { components, paths } from "./api.js";
import * as own from "./client.js";

type Schemas = components["schemas"];
const api = createClient<paths>({ baseUrl: "http://127.0.0.1:8000" });

const created = await api.POST("/api/v1/sessions", { body: {} });
if (created.error) throw new Error(created.error.error.message);
const params = { path: { session_id: created.data.id } };

const { data } = await api.POST("/api/v1/sessions/{session_id}/turns", { params, body: { message: "Hello" } });
const reply: string = data!.reply;
const tokens: number = data!.usage.reply_tokens;
const turn: Schemas["Turn"] = data!;
for (const part of turn.parts) {
  if (part.type === "tool_call") {
    await api.POST("/api/v1/sessions/{session_id}/turns/{number}/resume", {
      params: { path: { ...params.path, number: turn.number } },
      body: { approvals: [{ id: part.id, approved: true }] },
    });
  }
  if (part.type === "reasoning") console.log(part.text);
}
// @ts-expect-error: there is no such field
console.log(data!.replly);

type Events = paths["/api/v1/sessions/{session_id}/turns/{number}/events"]["get"]["responses"][200];
function textOf(event: Events["content"]["text/event-stream"]): string {
  if (event.event === "delta" || event.event === "part_delta") return event.data.text;
  return event.event === "part" ? event.data.part.type : event.data.reply;
}

const messages = [{ role: "user", content: "Hello" }];
const completion = await api.POST("/v1/chat/completions", { body: { model: "default", messages } });
const content: string | null = completion.data!.choices[0]!.message.content;
const tools = [{ type: "function", function: { name: "weather", parameters: {} } }];
await api.POST("/v1/chat/completions", {
  body: {
    model: "default",
    messages,
    tools: [{ type: "function", function: tools[0]!.function }],
    response_format: { type: "json_schema", json_schema: { name: "answer", schema: {} } },
  },
});
await api.POST("/api/v1/files", { body: { file: new File(["a"], "a.txt") } });
const response = await api.POST("/v1/responses", { body: { input: "Hello" } });
for (const item of response.data!.output) if (item.type === "function_call") console.log(item.call_id);
const conversation: string = (await api.POST("/v1/conversations", { body: {} })).data!.id;
const found = await api.GET("/api/v1/admin/sessions", { params: { query: { q: "refund" } } });
console.log(reply, tokens, textOf, content, conversation, found.data!.items[0]?.user);

type Alike<One, Other> = [One, keyof One] extends [Other, keyof Other]
  ? [Other, keyof Other] extends [One, keyof One]
    ? true
    : false
  : false;
type Sent<Options> = Omit<Options, "signal" | "idempotencyKey">;
const agreement: [
  Alike<own.Turn, Schemas["Turn"]>,
  Alike<own.Session, Schemas["Session"]>,
  Alike<own.Prompt, Schemas["Prompt"]>,
  Alike<own.Profile, Schemas["Profile"]>,
  Alike<own.UploadedFile, Schemas["File"]>,
  Alike<Sent<own.SendOptions>, Omit<Schemas["NewTurn"], "message" | "stream">>,
  Alike<Sent<own.ResumeOptions>, Omit<Schemas["Resume"], "stream">>,
] = [true, true, true, true, true, true, true];

const client = new own.Client({ token: "" });
for await (const growing of client.send((await client.createSession()).id, "Hello", { events: "parts" })) {
  console.log(growing.reply, agreement);
}
