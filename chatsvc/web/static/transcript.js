// The console's view of one session.

import { $, ask, count, fill, h, iconButton, latestOnly, notify, pager, when } from "./dom.js";
import { renderReplies } from "./markdown.js";
import { hidePrompt, showPrompt } from "./prompt-panel.js";
import { turnElement } from "./turn.js";

const nextSignal = latestOnly();

export const badge = (text, kind = "plain") => text && h(`span.badge.${kind}`, {}, text);

export const badges = (turn) =>
  [
    turn.status !== "completed" && badge(turn.status, turn.error ? "bad" : "plain"),
    turn.finish_reason === "length" && badge("cut off"),
    turn.imported && badge("imported"),
    turn.superseded_by && badge(`superseded by ${turn.superseded_by}`),
    turn.feedback?.rating && badge(`rated ${turn.feedback.rating}`, turn.feedback.rating === "up" ? "good" : "bad"),
  ].filter(Boolean);

export function hideTranscript() {
  nextSignal();
  hidePrompt();
  $("transcript").hidden = true;
}

/** Opens at turn `number`, if one is given. */
export async function showTranscript(client, id, { number, mayErase, onErased }) {
  const signal = nextSignal();
  const path = `admin/sessions/${encodeURIComponent(id)}`;
  const session = await client.json("GET", path, { signal });
  const turns = h("div.turns");
  const { load, more } = pager(
    async (cursor) => {
      const page = await client.json("GET", `${path}/turns`, { query: { limit: 200, cursor }, signal });
      await renderReplies(client, page.items);
      signal.throwIfAborted();
      return page;
    },
    (items) => turns.append(...items.map((turn) => reviewed(client, path, turn))),
  );

  async function erase(what, target, query) {
    const text = "Its turns, summaries and search entries go for good. This cannot be undone.";
    if (!(await ask({ title: `Erase ${what}?`, text, confirm: "Erase", danger: true }))) return;
    const erased = await client.json("DELETE", target, { query });
    notify(`Erased: ${Object.entries(erased).map(([name, amount]) => `${name.replace("_", " ")} ${amount}`).join(", ")}.`);
    await onErased();
  }

  const facts = [session.id, session.user, session.profile, session.deleted_at ? "deleted" : session.status];
  const closer = iconButton("close", "Close the transcript", () => (location.hash = ""));
  do await load();
  while (!more.hidden && turns.children.length < number);
  fill(
    $("transcript"),
    h("header", {}, h("h2", {}, session.title || "Untitled"), closer),
    h(
      "div.scroll",
      {},
      h("p.hint", {}, facts.join(" · ")),
      Object.keys(session.metadata).length > 0 && h("p.hint", {}, h("code", {}, JSON.stringify(session.metadata))),
      mayErase &&
        h(
          "div.buttons",
          {},
          h("button", { onclick: () => erase(`the session ${session.id}`, path) }, "Erase session"),
          h("button", { onclick: () => erase(`everything of ${session.user}`, "admin/users", { user: session.user }) }, "Erase user"),
        ),
      turns,
      more,
    ),
  );
  hidePrompt();
  $("transcript").hidden = false;
  closer.focus();
  if (number) turns.children[number - 1]?.scrollIntoView();
}

function reviewed(client, path, turn) {
  const { prompt_tokens, cached_tokens, reply_tokens } = turn.usage;
  const facts = [
    turn.model,
    prompt_tokens && `${count(prompt_tokens)} in (${count(cached_tokens)} cached), ${count(reply_tokens)} out`,
    turn.first_token_ms !== null && `first token ${count(turn.first_token_ms)} ms`,
    !turn.imported && turn.finished_at && `took ${count(Date.parse(turn.finished_at) - Date.parse(turn.created_at))} ms`,
  ];
  const prompt = async () => showPrompt(turn.number, await client.json("GET", `${path}/turns/${turn.number}/prompt`));
  return turnElement(turn, {
    head: h("p.hint", {}, `${turn.number} · ${when(turn.created_at)} `, badges(turn)),
    replyTools: [
      !turn.imported && iconButton("prompt", "Show the prompt", prompt),
      h("small", {}, facts.filter(Boolean).join(" · ")),
      turn.feedback?.comment && h("q", {}, turn.feedback.comment),
    ],
  });
}
