// The turns of the open conversation, with their controls, and the messages that are still on their way.

import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { describe } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { isUnderWay } from "../shared/live-session.js";
import { focusOn, redraw } from "../shared/page.js";
import { promptButton } from "../shared/prompt-view.js";
import { filesOf, hasCalls, isFromStaff, isNotice, messageView, problemOf, rawButton, turnView } from "../shared/turn-view.js";
import { button, copyButton, iconButton, messageBox, moreButton, noticeBox, onEscape, progressOf } from "../shared/widgets.js";
import { isFailedEdit, shownTurns } from "./branch.js";

const NEAR_TOP_PX = 120;

export function turnsView(conversation, profile) {
  const { id, live, outbox, mayChange, turns: current } = conversation;
  const turns = shownTurns(current);
  const placeOf = (turn, index) => ({ before: turns[index - 1], isLast: index === turns.length - 1, isAttempt: isFailedEdit(turn), mayChange });
  const isAtStart = !live || (live.list.isLoaded && !live.list.cursor);
  const onscroll = ({ target }) => live?.list.cursor && !live.list.error && target.scrollTop < NEAR_TOP_PX && live.list.more();
  return h(
    "div.scroll",
    { key: id ?? "new", id: "scroll", tabindex: 0, role: "log", "aria-label": t("Turns"), "data-follows": "", onscroll },
    h(
      "div.column",
      { id: "turns" },
      live && [(live.list.error || !outbox.messages.length) && progressOf(live.list), moreButton(live.list, t("Show earlier turns"))],
      isAtStart && !turns.length && !outbox.messages.length && openingView(profile),
      isAtStart && profile?.greeting && h("p", { id: "greeting" }, profile.greeting),
      turns.map((turn, index) => ownTurnView(conversation, turn, placeOf(turn, index))),
      outbox.messages.map((message) => unconfirmedView(conversation, message)),
    ),
  );
}

const openingView = (profile) => h("div.opening", {}, h("h2", {}, t("What is on your mind?")), h("p.hint", {}, profile?.description));

const isCutOff = (turn) => turn.steps.at(-1)?.finish_reason === "length" && turn.status === "completed" && turn.parts.at(-1)?.type === "text" && turn.reply !== "";

function ownTurnView(conversation, turn, { before, isLast, isAttempt, mayChange }) {
  const { live, draft } = conversation;
  const hasMessage = turn.message !== "" || filesOf(turn).length > 0;
  const repeatsBefore = isAttempt && before?.message === turn.message;
  // An edit that failed stands after turns that it did not replace. Once others follow it, it has no place to go back to.
  const mayEdit = mayChange && hasMessage && (isLast || !isAttempt);
  const mayRetry = mayChange && hasMessage && isLast;
  async function edit() {
    const open = draft.value.edit;
    const isChanged = open && open.text !== conversation.turns.find((it) => it.number === open.number)?.message;
    const question = { title: t("Discard your other edit?"), text: open?.text, confirm: t("Discard"), isDangerous: true };
    if (isChanged && !(await ask(question))) return;
    draft.change({ edit: { number: turn.number, text: turn.message } });
    focusOn("#editor");
  }
  const isSentAgain = () => conversation.turns.some((it) => it.number > turn.number && it.message === turn.message);
  const maySendAnew = turn.error && hasMessage && !isLast && !isAttempt && !isSentAgain();
  const reuse = () => (draft.takeBack({ text: turn.message, files: filesOf(turn) }), focusOn("#message"));
  const problem = problemOf(turn);
  return turnView(live, turn, {
    asked: draft.value.edit?.number === turn.number ? editorView(conversation, turn) : repeatsBefore ? [] : null,
    messageTools: mayEdit && iconButton("edit", t("Edit"), edit, { id: `edit-${turn.number}` }),
    approver: "user",
    decide: (call, approved) => conversation.decide(turn, call, approved),
    withdraw: () => conversation.cancel(turn),
    problem: isAttempt && before?.number >= turn.replaces ? `${problem ?? ""} ${t("Nothing was replaced.")}` : problem,
    remedies: [
      mayRetry && isCutOff(turn) && button(t("Continue"), () => conversation.continueReply(turn)),
      mayChange && isLast && turn.error && hasCalls(turn)
        ? button(t("Retry"), () => conversation.carryOn(turn))
        : mayRetry && !turn.handed_over && turn.notice_code !== "outside_hours" && button(t("Retry"), () => regenerate(conversation, turn)),
      maySendAnew && button(t("Retry"), () => sendAnew(conversation, turn)),
      isAttempt && !isLast && !repeatsBefore && button(t("Copy to the message box"), reuse),
      turn.status === "queued" && button(t("Withdraw"), () => conversation.cancel(turn)),
    ],
    replyTools: !isUnderWay(turn) && [
      versionsView(conversation, turn),
      turn.reply !== "" && !isNotice(turn) && [copyButton(t("Copy"), turn.reply), /^\s*[{[]/.test(turn.reply) && rawButton(live, turn), ratingView(conversation, turn)],
      mayRetry && !problem && !turn.handed_over && turn.status === "completed" && iconButton("again", t("Regenerate"), () => regenerate(conversation, turn)),
      conversation.account.may("developer") && !isFromStaff(turn) && !isNotice(turn) && promptButton(turn),
    ],
  });
}

const savedMemory = (turn) => turn.parts.some((it) => it.type === "tool_call" && it.name === "remember" && it.state === "done");

/** What a new version of this turn would do besides, or "" if nothing. */
function warningFor(conversation, turn) {
  const displaced = conversation.displacedBy(turn);
  return [
    displaced.length > 1 && t("Later turns that this sets aside: {count}. The arrows under the reply bring them back.", { count: displaced.length - 1 }),
    displaced.some(savedMemory) && t("A memory that was saved here will be removed."),
    displaced.some(hasCalls) && t("What tools have done is not undone, and the model may call them again."),
  ]
    .filter(Boolean)
    .join(" ");
}

async function regenerate(conversation, turn) {
  const [text, lastTurn] = [warningFor(conversation, turn), conversation.turns.at(-1).number];
  if (text && !(await ask({ title: t("Answer this again?"), text, confirm: t("Send") }))) return;
  conversation.sendAgain(turn, turn.message, lastTurn);
  focusOn("#message");
}

async function sendAnew(conversation, turn) {
  const text = t("What tools have done is not undone, and the model may call them again.");
  if (!hasCalls(turn) || (await ask({ title: t("Answer this again?"), text, confirm: t("Send") }))) conversation.sendAnew(turn);
}

function editorView(conversation, turn) {
  const { draft } = conversation;
  const { text } = draft.value.edit;
  const maySend = conversation.mayChange && (text.trim() !== "" || filesOf(turn).length > 0);
  const cancel = () => (draft.change({ edit: null }), focusOn(`#edit-${turn.number}`));
  function onsubmit() {
    if (!maySend) return;
    draft.change({ edit: null });
    conversation.sendAgain(turn, text);
    focusOn("#message");
  }
  return h(
    "form.editor",
    { onsubmit, onkeydown: onEscape(cancel) },
    messageBox(t("Edited message"), text, (written) => (draft.change({ edit: { number: turn.number, text: written } }), redraw()), { id: "editor" }),
    h("p.hint", { role: "status" }, warningFor(conversation, turn)),
    h("div.buttons", {}, button(t("Cancel"), cancel), h("button.primary", { "aria-disabled": !maySend }, t("Save and send"))),
  );
}

function versionsView(conversation, turn) {
  const versions = conversation.versionsOf(turn);
  const index = versions.indexOf(turn.number);
  const arrow = (name, label, number) => {
    const choose = async () => (await conversation.select(number), focusOn(`#${name}-${number}`));
    return iconButton(name, label, choose, { id: `${name}-${turn.number}`, "aria-disabled": !number || !conversation.mayChange });
  };
  return (
    versions.length > 1 &&
    h(
      "span.versions",
      {},
      arrow("previous", t("Previous version"), versions[index - 1]),
      h("small", {}, `${index + 1} / ${versions.length}`),
      arrow("next", t("Next version"), versions[index + 1]),
    )
  );
}

function ratingView(conversation, turn) {
  const { rating = null, comment = null } = turn.feedback ?? {};
  const thumb = (name, label) =>
    iconButton(name, label, () => conversation.rate(turn, rating === name ? null : name, comment), { "aria-pressed": rating === name });
  const kept = { drafts: conversation.account.drafts, name: `comment ${conversation.id} ${turn.number}` };
  const field = { ...kept, tag: "textarea", label: t("Comment"), value: comment ?? "", attributes: { maxlength: 4000 } };
  const explain = () => ask({ title: t("Add a comment"), field, confirm: t("Save"), action: (text) => conversation.rate(turn, rating, text) });
  return [thumb("up", t("Good reply")), thumb("down", t("Bad reply")), (rating || comment) && iconButton("comment", t("Add a comment"), explain)];
}

function unconfirmedView(conversation, message) {
  const { outbox, files } = conversation;
  const isRegeneration = message.replaces && !message.editOf;
  const problem = `${outbox.error ? describe(outbox.error) : ""} ${t("This message may not have arrived. Retrying will not send it twice.")}`;
  return h(
    "article.unconfirmed",
    { key: message.id },
    !isRegeneration && messageView(files, message.text, message.files),
    outbox.isSending
      ? h("p.hint", {}, t("Sending…"))
      : noticeBox(problem, { isError: true }, button(t("Retry"), () => void outbox.sendAll()), button(t("Discard"), () => void conversation.discard(message))),
  );
}
