// What the model was sent for a turn, and how the budget was spent.

import { address, go } from "./address.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { indented } from "./json.js";
import { t } from "./language.js";
import { keyed, Request, started } from "./loading.js";
import { focusOn } from "./page.js";
import { Why, whyView } from "./why-view.js";
import { iconButton, onEscape, progressOf } from "./widgets.js";

/** The prompt that the address names, given the one that was shown before. */
export function promptFor(place, live, before) {
  const number = Number(place.prompt);
  // With `candidate`, it is the prompt of the turn in that replay.
  const path = place.candidate ? live?.path.replace("admin/", `admin/replays/${encodeURIComponent(place.candidate)}/`) : live?.path;
  const fetch = (signal) => live.client.json("GET", `${path}/turns/${number}/prompt`, { signal });
  const explain = (phrase, signal) => live.client.json("GET", `${live.path}/turns/${number}/prompt/why`, { query: { phrase }, signal });
  const create = () => Object.assign(started(new Request(fetch)), { number, why: !place.candidate && new Why(explain) });
  const prompt = keyed(before, live && number > 0 && `${path} ${number}`, create);
  if (prompt && prompt !== before) focusOn("#prompt header button");
  else if (before && !prompt && before.key === `${path} ${before.number}`) focusOn(`#show-prompt-${before.number}`);
  return prompt;
}

export const promptButton = ({ number, imported, model }) =>
  !imported && model && iconButton("prompt", t("Show the prompt"), () => go({ ...address(), prompt: number, candidate: null }), { id: `show-prompt-${number}` });

export function promptView(prompt) {
  const close = () => go({ ...address(), prompt: null });
  const later = (it) => [h("h3", {}, it.step > 1 ? t("Then, in step {step}", it) : t("Then")), requestView(it)];
  return h(
    "aside.panel",
    { id: "prompt", "aria-label": t("Prompt"), onkeydown: onEscape(close) },
    h("header", {}, h("h2", {}, prompt.why ? t("What the model saw in turn {number}", prompt) : t("What the candidate saw in turn {number}", prompt)), iconButton("close", t("Close the prompt"), close)),
    h("div.scroll", { tabindex: 0 }, progressOf(prompt), prompt.value && [prompt.why && whyView(prompt.why), requestView(prompt.value), prompt.value.follow_ups.map(later)]),
  );
}

function requestView({ tokens, budget, breakdown, window, passages, digest, memories, summary_through, excerpted, tools, messages, text }) {
  const shares = Object.entries({
    system: [t("system"), tools.length > 0 && t("with the tools"), memories.length > 0 && t("with saved memories")],
    digest: [t("digest"), digest.length > 0 && t("passages: {count}", { count: count(digest.length) })],
    summary: [t("summary"), summary_through && t("through turn {number}", { number: summary_through })],
    window: [t("window"), window.length > 0 && turnList(window)],
    recall: [t("recall"), origins(passages)],
    message: [t("message"), excerpted.length > 0 && t("with passages of files")],
  });
  const legendItem = ([part, [name, ...notes]]) => [
    h("dt", {}, h(`i.part-${part}`), name, h("small", {}, notes.filter(Boolean).join(", "))),
    h("dd", {}, count(breakdown[part])),
  ];
  const blocks = text === null ? messages.map(messageBlock) : [{ role: t("rendered text"), content: text }];
  return [
    h("p.spent", {}, h("b", {}, count(tokens)), " ", t("of {budget} tokens", { budget: count(budget) })),
    h("div.budget", { "aria-hidden": true }, shares.map(([part]) => h(`span.part-${part}`, { width: `${(100 * breakdown[part]) / budget}%` }))),
    h("dl.legend", {}, shares.map(legendItem)),
    tools.map(toolView),
    blocks.map(({ role, content }) => h("section.sent", {}, h("h3", {}, role), h("pre", {}, content))),
  ];
}

const toolView = ({ name, description, parameters }) =>
  h("details.sent", {}, h("summary", {}, t("tool definition: {name}", { name })), h("pre", {}, `${description}\n${indented(parameters)}`.trim()));

/** A message's text, and then whatever else it has, such as its tool calls or the IDs of its images. */
function messageBlock({ role, content, ...others }) {
  const lines = Object.entries(others).map(([name, value]) => `${name}: ${indented(value)}`);
  return { role, content: [content, ...lines].filter(Boolean).join("\n") };
}

/** Where the passages are from, as in "turn 2; turns 4–5 of alice_20261225_001". */
function origins(passages) {
  const sessions = [...new Set(passages.map((it) => it.session_id))];
  const turnsOf = (id) => turnList([...new Set(passages.filter((it) => it.session_id === id).map((it) => it.turn))].sort((a, b) => a - b));
  return sessions.map((id) => (id ? t("{turns} of {id}", { turns: turnsOf(id), id }) : turnsOf(id))).join("; ");
}

/** [1, 2, 3, 7] reads "turns 1–3, 7". */
function turnList(numbers) {
  const firsts = numbers.filter((number) => !numbers.includes(number - 1));
  const lasts = numbers.filter((number) => !numbers.includes(number + 1));
  const list = firsts.map((first, index) => (first === lasts[index] ? first : `${first}–${lasts[index]}`)).join(", ");
  return numbers.length > 1 ? t("turns {list}", { list }) : t("turn {list}", { list });
}
