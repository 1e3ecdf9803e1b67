// "Why did it forget?": where the earlier passages with a phrase went when a prompt was built.

import { h } from "./dom.js";
import { t } from "./language.js";
import { Request, started } from "./loading.js";
import { badge, progressOf } from "./widgets.js";

/** Each place has a name, a meaning, and whether the model had the passage. */
const places = () => ({
  window: [t("in the window"), t("The model had it, in the window."), true],
  digest: [t("in the digest"), t("The model had it, in the digest."), true],
  recalled: [t("recalled"), t("The model had it, as a recalled passage."), true],
  searched: [t("found by a search"), t("The model found it with search_history."), true],
  shortened: [t("shortened"), t("Its turn was in the window, but that turn's tool results were shortened to make room.")],
  outranked: [t("outranked"), t("It was outside the window, and neither the digest nor recall chose it.")],
  edited_away: [t("edited away"), t("An edit had taken it out of the conversation.")],
  failed: [t("in a failed turn"), t("Its turn had failed or been withdrawn.")],
  forgotten: [t("forgotten"), t("It is not quoted, since it was forgotten on request or with a deleted memory.")],
  other_session: [t("in another session"), t("It is in another session, which this profile does not quote.")],
  never_said: [null, t("No earlier turn that is still stored has these words. Attached files are not searched.")],
});

/** The question about one prompt. `ask` is given a phrase and a signal. */
export class Why {
  phrase = "";
  answer = null;

  constructor(ask) {
    this.ask = ask;
  }

  submit() {
    const phrase = this.phrase.trim();
    this.answer?.close();
    this.answer = phrase && started(new Request((signal) => this.ask(phrase, signal)));
  }
}

export function whyView(why) {
  const { phrase, answer } = why;
  const input = { type: "search", maxlength: 200, dir: "auto", placeholder: t("Words that were said earlier"), "aria-label": t("Words that were said earlier") };
  return h(
    "section",
    { id: "why" },
    h("form", { onsubmit: () => why.submit() }, h("input", { ...input, value: phrase, oninput: (event) => (why.phrase = event.target.value) }), h("button", {}, t("Why did it forget?"))),
    answer && [progressOf(answer), answer.value && explanationView(answer.value)],
  );
}

function explanationView({ verdict, items, has_more, in_summary, in_memories }) {
  const known = places();
  const sentences = [known[verdict][1], in_summary && t("The summary has these words."), in_memories && t("A saved memory has them.")];
  function findingView({ session_id, turn, side, day, text, place, shared_words }) {
    const speaker = { message: t("user"), reply: t("reply"), tools: t("tool") }[side];
    const shared = shared_words.length ? t("shares with the message: {words}", { words: shared_words.join(", ") }) : t("shares no word with the message");
    const facts = [speaker, t("{turns} of {id}", { turns: t("turn {list}", { list: turn }), id: session_id }), day, place === "outranked" && shared];
    return h("li", {}, badge(known[place][0], known[place][2] ? "good" : "bad"), " ", h("small", {}, facts.filter(Boolean).join(" · ")), h("q.plain-text", { dir: "auto" }, text));
  }
  return [
    h("p", { role: "status" }, sentences.filter(Boolean).join(" ")),
    items.length > 0 && h("ul", {}, items.map(findingView)),
    has_more && h("p.hint", {}, t("There are more. A longer phrase finds fewer.")),
  ];
}
