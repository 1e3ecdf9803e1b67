// The panel with one session: its facts, and every turn, step and note.

import { address, go } from "../shared/address.js";
import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { count, milliseconds, titleOf, when } from "../shared/format.js";
import { t } from "../shared/language.js";
import { focusOn, notify } from "../shared/page.js";
import { promptButton } from "../shared/prompt-view.js";
import { rawButton, turnView } from "../shared/turn-view.js";
import { button, iconButton, moreButton, noticeBox, onEscape, progressOf, select } from "../shared/widgets.js";
import { saveCase } from "./cases.js";
import { eraseSession, eraseUser } from "./erasure.js";
import { memoriesView } from "./memories.js";
import { sessionBadges, turnBadges } from "./results.js";
import { staffView } from "./staff-view.js";

const close = () => go({ ...address(), session: null, turn: null, prompt: null });

/** `list` is the results that it was opened from, if there are any. */
export function transcriptView(transcript, { list, isCovered }) {
  const { session, account, isGone } = transcript;
  const isFromEnd = transcript.order === "desc";
  return h(
    "aside.panel",
    { id: "transcript", tabindex: -1, "aria-label": t("Transcript"), inert: isCovered, onkeydown: onEscape(close) },
    h(
      "header",
      {},
      h("h2", { dir: "auto" }, session ? titleOf(session) : transcript.id),
      list && [stepButton(list, "previous", t("Previous result"), -1), stepButton(list, "next", t("Next result"), 1)],
      iconButton("close", t("Close the transcript"), close, { id: "close-transcript" }),
    ),
    h(
      "div.scroll",
      { key: transcript.id, tabindex: 0, "data-follows": isFromEnd && "" },
      isGone
        ? noticeBox(t("This session was deleted, or does not exist."))
        : [
            session && factsView(transcript, list),
            isFromEnd && moreButton(transcript.list, t("Show earlier turns")),
            turnsAndNotes(transcript),
            progressOf(transcript.list),
            !isFromEnd && moreButton(transcript.list),
          ],
    ),
    session && !isGone && !session.deleted_at && account.may("agent") && staffView(transcript),
  );
}

function stepButton(list, name, label, step) {
  const { session, turn } = address();
  const isOpen = (place) => place.session === session && (!place.turn || String(place.turn) === turn);
  const index = list.items.map(list.placeOf).findIndex(isOpen) + step;
  async function onclick() {
    const { hash } = location;
    if (index === list.items.length) await list.more();
    if (list.items[index] && location.hash === hash) go({ ...address(), turn: null, prompt: null, ...list.placeOf(list.items[index]) }, { replace: true });
  }
  return iconButton(name, label, onclick, { "aria-disabled": index < 0 || (index === list.items.length && !list.cursor) });
}

function factsView(transcript, list) {
  const { session, account } = transcript;
  const metadataView = (label, value) => Object.keys(value).length > 0 && h("p.hint", {}, label, " ", h("code", {}, JSON.stringify(value)));
  async function afterErasing(report) {
    if (!report) return;
    close();
    focusOn("#results");
    notify(report);
    await list?.load();
  }
  return h(
    "div.facts",
    {},
    h("p.hint", {}, [session.id, session.user, session.profile].map((fact) => [h("bdi", {}, fact), " · "]), sessionBadges(session)),
    h("p.hint", {}, t("Dates and times are in {timezone}.", account)),
    session.handover_reason && h("p.hint", {}, t("Reason"), " ", h("q", {}, session.handover_reason)),
    session.contact && h("p.hint", {}, t("Contact"), " ", h("bdi", {}, session.contact)),
    metadataView(t("Metadata"), session.metadata),
    metadataView(t("The backend's metadata"), session.backend_metadata),
    memoriesView(transcript),
    account.may("admin") &&
      h(
        "div.buttons",
        {},
        button(t("Change the profile"), () => changeProfile(transcript)),
        button(t("Erase session"), () => eraseSession(account.client, session).then(afterErasing)),
        button(t("Erase user"), () => eraseUser(account.client, session.user).then(afterErasing)),
      ),
  );
}

async function changeProfile(transcript) {
  const { items } = await transcript.client.profiles();
  const names = Object.fromEntries(items.map(({ name }) => [name, name]));
  let profile = names[transcript.session.profile] ?? items[0].name;
  const more = () => h("label.field", {}, t("Profile"), select(names, profile, (chosen) => (profile = chosen)));
  await ask({ title: t("Change the profile"), more, confirm: t("Save"), action: () => transcript.change({ profile }) });
}

/** In the order that they were written. Notes beyond the turns that are loaded stand at either end. */
function turnsAndNotes(transcript) {
  const noteView = ({ number, author, text, created_at }) =>
    h(
      "div.note",
      { key: `note ${number}` },
      h("p.hint", {}, t("Note by {author}, for staff only", { author }), " · ", when(created_at, transcript.account.timezone)),
      h("p.plain-text", { dir: "auto" }, text),
    );
  const items = [...transcript.turns, ...(transcript.notes.value?.items ?? [])];
  const turnTimes = transcript.turns.map((turn) => Date.parse(turn.created_at));
  // Imported turns may have any times, so turns keep their order, and only notes are placed by theirs.
  const place = (it, index) => (it.parts ? index : turnTimes.findLastIndex((time) => time <= Date.parse(it.created_at)) + 0.5);
  const sorted = items.map((it, index) => [place(it, index), it]).sort((a, b) => a[0] - b[0]);
  return sorted.map(([, it]) => (it.parts ? reviewedTurnView(transcript, it) : noteView(it)));
}

const tokensOf = (usage) =>
  t("{prompt} in ({cached} cached), {reply} out", { prompt: count(usage.prompt_tokens), cached: count(usage.cached_tokens), reply: count(usage.reply_tokens) });

function reviewedTurnView(transcript, turn) {
  const { account } = transcript;
  const facts = [
    turn.model,
    turn.profile_version,
    turn.usage.prompt_tokens && tokensOf(turn.usage),
    turn.first_token_ms !== null && t("first token {time}", { time: milliseconds(turn.first_token_ms) }),
    turn.model && turn.finished_at && t("took {time}", { time: milliseconds(Date.parse(turn.finished_at) - Date.parse(turn.created_at)) }),
  ];
  function stepView(number) {
    const step = turn.steps[number - 1];
    return step && h("p.hint.step", {}, [t("Step {number}", { number }), step.finish_reason, tokensOf(step.usage)].filter(Boolean).join(" · "));
  }
  return turnView(transcript, turn, {
    head: h("p.hint", { class: turn.number === transcript.chosenTurn && "chosen" }, `${turn.number} · ${when(turn.created_at, account.timezone)} `, turnBadges(turn)),
    approver: "agent",
    decide: account.may("agent") && ((call, approved) => transcript.decide(turn, call, approved)),
    stepView: turn.steps.length > 1 && stepView,
    replyTools: [
      promptButton(turn),
      (turn.model || turn.imported) && turn.message !== "" && iconButton("plus", t("Save as a case"), () => saveCase(account.client, turn)),
      (turn.model || turn.imported) && rawButton(transcript, turn),
      h("small", {}, facts.filter(Boolean).join(" · ")),
      turn.feedback?.comment && h("q", { dir: "auto" }, turn.feedback.comment),
    ],
  });
}
