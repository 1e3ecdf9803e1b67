// The parts of a reply: reasoning, texts, tool calls and sources. `live` is the `LiveSession` that it belongs to.

import { citedSources, sourcesView } from "./citations.js";
import { h } from "./dom.js";
import { when } from "./format.js";
import { indented, parseStructured, valueView } from "./json.js";
import { t } from "./language.js";
import { badge, button, icon } from "./widgets.js";

/**
 * All but what the user sent. `decide` is given a call that `approver` may decide on, and the decision. `withdraw` takes
 * back the turn's requests to staff.
 */
export function replyView(live, turn, { approver, decide, withdraw, stepView }) {
  const isRaw = live.rawTurns.has(turn.number);
  const cited = citedSources(turn);
  const partView = (part, index) => {
    const isGrowing = turn.status === "running" && index === turn.parts.length - 1;
    if (part.type === "reasoning") return reasoningView(part, isGrowing);
    if (part.type === "tool_call") return callView(turn, part, { isRaw, isForStaff: live.asStaff, decide: part.approver === approver && decide, withdraw });
    if (part.role === "user" || !["text", "refusal"].includes(part.type)) return null;
    if (part.role === "agent") return staffView(part, turn.parts.filter((it) => it.type === "file").map((it) => live.files.view(it)));
    if (part.role === "service") return h("p.from-service", { dir: "auto" }, part.text);
    if (isRaw) return h("pre.raw", {}, part.text);
    const structured = !isGrowing && parseStructured(part.text);
    return structured ? h("div.structured", {}, valueView(structured)) : live.markdown.view(`${turn.number} ${index}`, part.text, { isGrowing, cited });
  };
  const endsStep = ({ step }, index) => step > 0 && turn.parts.findLastIndex((it) => it.step === step) === index;
  return h(
    "div.reply",
    {},
    turn.parts.map((part, index) => [partView(part, index), stepView && endsStep(part, index) && stepView(part.step)]),
    sourcesView(turn, cited, { showsAll: isRaw }),
  );
}

const reasoningView = ({ text }, isGrowing) =>
  h("details.reasoning", {}, h("summary", {}, isGrowing ? t("Thinking…") : t("Reasoning")), h("p.plain-text", { dir: "auto" }, text));

const staffView = ({ author, text }, files) =>
  h(
    "div.from-staff",
    {},
    h("p.author", {}, icon("person"), h("bdi", {}, author), badge(t("a person"), "good")),
    files.length > 0 && h("div.files", {}, files),
    h("p.plain-text", { dir: "auto" }, text),
  );

function callView(turn, call, { isRaw, isForStaff, decide, withdraw }) {
  const result = turn.parts.find((part) => part.type === "tool_result" && part.id === call.id);
  const isOpen = call.state === "awaiting_approval" && !turn.superseded_by && (turn.status === "waiting" || Boolean(call.expires_at));
  const shown = (value) => (isRaw ? h("pre.raw", {}, indented(value)) : h("div.structured", {}, valueView(value)));
  const name = [call.title && h("b", {}, call.title), (isForStaff || !call.title) && h("code", {}, call.name)];
  return h(
    "div.call",
    { class: isOpen && "asking" },
    h(
      "details",
      { open: isOpen },
      h("summary", {}, name, stateBadge(call, Boolean(decide))),
      Object.keys(call.arguments).length > 0 && [h("p.hint", {}, t("Arguments")), shown(call.arguments)],
      result && (isForStaff || !call.is_private) && [h("p.hint", {}, result.is_error ? t("Error") : t("Result")), shown(result.output)],
      call.is_private && isForStaff && h("p.hint", {}, t("The user is not shown this result.")),
      call.decided_by && h("p.hint", {}, t("Decided by {name}", { name: call.decided_by })),
    ),
    isOpen && call.expires_at && h("p.hint", {}, t("This request stays open until {time}.", { time: when(call.expires_at) })),
    isOpen && (decide ? decisionView(call, decide) : withdraw && h("div.buttons", {}, button(t("Withdraw the request"), withdraw))),
  );
}

/** By the IDs of their calls, the decisions that are on their way. */
const deciding = new Map();

/** A decision that is on its way may yet arrive, so the opposite one cannot be sent meanwhile. */
function decisionView(call, decide) {
  const pending = deciding.get(call.id);
  async function choose(approved) {
    deciding.set(call.id, approved);
    await decide(call, approved).finally(() => deciding.delete(call.id));
  }
  const choice = (approved, label, kind) =>
    button(pending === approved ? t("Sending…") : label, () => choose(approved), { class: kind, "aria-disabled": pending !== undefined });
  return h("div.buttons", {}, choice(false, t("Deny")), choice(true, t("Approve"), "primary"));
}

function stateBadge({ state, approver }, mayDecide) {
  const [name, kind] = {
    awaiting_result: [t("waiting for a result")],
    awaiting_approval: [approver === "agent" ? t("needs approval by staff") : mayDecide ? t("needs your approval") : t("needs the user's approval")],
    running: [t("running")],
    done: [t("done"), "good"],
    failed: [t("failed"), "bad"],
    approved: [t("approved"), "good"],
    denied: [t("denied")],
    unanswered: [t("unanswered")],
    unknown: [t("outcome unknown"), "bad"],
  }[state];
  return badge(name, kind);
}
