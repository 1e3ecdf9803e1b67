// What the model was sent for a turn, and how the budget was spent.

import { $, count, fill, h, iconButton } from "./dom.js";

const PARTS = ["system", "summary", "window", "recall", "message"];

export function showPrompt(number, prompt) {
  const opener = document.activeElement;
  const close = () => (hidePrompt(), opener.focus());
  const closer = iconButton("close", "Close the prompt", close);
  fill(
    $("prompt"),
    h("header", {}, h("h2", {}, `What the model saw in turn ${number}`), closer),
    h("div.scroll", { tabindex: 0 }, request(prompt), ...prompt.follow_ups.map((it) => [h("h3", {}, it.step > 1 ? `Then, in step ${it.step}` : "Then"), ...request(it)])),
  );
  $("prompt").hidden = false;
  $("prompt").onkeydown = (event) => event.key === "Escape" && close();
  closer.focus();
}

export function hidePrompt() {
  $("prompt").hidden = true;
}

function request({ tokens, budget, breakdown, window, passages, memories, summary_through, excerpted, tools, messages, text }) {
  const notes = {
    system: [tools.length > 0 && "with the tools", memories.length > 0 && "with saved memories"].filter(Boolean).join(", "),
    message: excerpted.length > 0 && "with passages of files",
    summary: summary_through && `through turn ${summary_through}`,
    window: window.length > 0 && turnList(window),
    recall: origins(passages),
  };
  const bar = h("div.budget", { role: "img", "aria-label": `${tokens} of ${budget} tokens` });
  const legend = h("dl.legend");
  for (const part of PARTS) {
    bar.appendChild(h(`span.part-${part}`, { title: part })).style.width = `${(100 * breakdown[part]) / budget}%`;
    legend.append(h("dt", {}, h(`i.part-${part}`), part, h("small", {}, notes[part] || "")), h("dd", {}, count(breakdown[part])));
  }
  const sent = [...tools.map(toolBlock), ...messages.map(messageBlock)];
  const blocks = text === null ? sent : [{ role: "rendered text", content: text }];
  return [
    h("p.spent", {}, h("b", {}, count(tokens)), ` of ${count(budget)} tokens`),
    bar,
    legend,
    ...blocks.map(({ role, content }) => h("section.sent", {}, h("h3", {}, role), h("pre", {}, content))),
  ];
}

function toolBlock({ name, description, parameters }) {
  return { role: `tool definition: ${name}`, content: `${description}\n${JSON.stringify(parameters, null, 2)}`.trim() };
}

/** A message's text, and then whatever else it has, such as its tool calls or the IDs of its images. */
function messageBlock({ role, content, ...others }) {
  const lines = Object.entries(others).map(([name, value]) => `${name}: ${JSON.stringify(value, null, 2)}`);
  return { role, content: [content, ...lines].filter(Boolean).join("\n") };
}

/** Where the passages are from, as in "turn 2; turns 4–5 of alice_20261225_001". */
function origins(passages) {
  const sessions = [...new Set(passages.map((it) => it.session_id))];
  const turnsOf = (id) => [...new Set(passages.filter((it) => it.session_id === id).map((it) => it.turn))].sort((a, b) => a - b);
  return sessions.map((id) => turnList(turnsOf(id)) + (id ? ` of ${id}` : "")).join("; ");
}

/** [1, 2, 3, 7] reads "turns 1–3, 7". */
function turnList(numbers) {
  const firsts = numbers.filter((number) => !numbers.includes(number - 1));
  const lasts = numbers.filter((number) => !numbers.includes(number + 1));
  const runs = firsts.map((first, index) => (first === lasts[index] ? first : `${first}–${lasts[index]}`));
  return `${numbers.length > 1 ? "turns" : "turn"} ${runs.join(", ")}`;
}
