// Takes client.js through files, parts, approvals, the queue, versions, memories and live events, and prints what it saw.

import { Client } from "./client.mjs";

const [url, token] = process.argv.slice(2);
const client = new Client({ url, token });
const all = async (turns) => {
  const seen = [];
  for await (const turn of turns) seen.push(turn);
  return seen;
};

const { id } = await client.createSession();
const file = await client.upload(new Blob(["七天"]), { name: "政策.txt" });
const asked = await all(client.send(id, "Pay", { attachments: [file.id], events: "parts" }));
const approvals = [{ id: asked.at(-1).parts.at(-1).id, approved: true }];
const resumed = await all(client.resume(id, 1, { approvals, events: "parts" }));
const followed = await all(client.follow(id, 1, { events: "parts" }));
await all(client.send(id, "Thanks", { if_busy: "enqueue" }));
await all(client.send(id, "Thank you", { replaces: 2 }));
const versions = (await client.versions(id, 3)).items.map((turn) => turn.number);
await client.select(id, 2);
const [kept, dropped] = [await client.saveMemory("Likes tea."), await client.saveMemory("Lives in Leeds.")];
await client.editMemory(kept.id, "Likes green tea.");
await client.removeMemory(dropped.id);

// The stream breaks off after its first event, and the first try to resume it is throttled.
const [realFetch, broken] = [fetch, await client.createSession()];
const mishaps = [
  async (...request) => new Response(/^[^]*?data:.*\n\n/.exec(await (await realFetch(...request)).text())[0]),
  async () => new Response("", { status: 429 }),
];
globalThis.fetch = (...request) => (mishaps.shift() ?? realFetch)(...request);
const mended = (await all(client.send(broken.id, "Hi"))).at(-1).reply;

const heard = [];
const other = await client.createSession();
for await (const { event, data } of client.listen(other.id)) {
  heard.push(`${event} ${data.handler ?? ""}`);
  if (data.handler === "bot") await client.handOver(other.id, "Help");
  if (data.handler === "human") await client.remove(other.id);
}

console.log(
  JSON.stringify({
    file: [(await client.file(file.id)).name, await (await client.download(file.id)).text()],
    removal: await client.removeFile(file.id).catch((error) => error.code),
    // In each stream: the turn as the client built it, and as the last event gave it.
    streams: [asked, resumed, followed].map((turns) => turns.slice(-2)),
    versions,
    heard,
    mended,
    memories: (await client.memories()).items.map((memory) => memory.text),
    current: (await client.turns(id)).items.map((turn) => turn.number),
  }),
);
