// The parts of a reply: reasoning, texts, tool calls and sources. `live` is the `LiveSession` that it belongs to.

import { citedSources, sourcesView } from "./citations.js";
import { h } from "./dom.js";
import { indented, parseStructured, valueView } from "./json.js";
import { t } from "./language.js";
import { badge, button, icon } from "./widgets.js";

/** All but what the user sent. `decide` is given a call that `approver` may decide on, and the decision. */
export function replyView(live, turn, { approver, decide, stepView }) {
  const isRaw = live.rawTurns.has(turn.number);
  const cited = citedSources(turn);
  const partView = (part, index) => {
    const isGrowing = turn.status === "running" && index === turn.parts.length - 1;
    if (part.type === "reasoning") return reasoningView(part, isGrowing);
    if (part.type === "tool_call") return callView(turn, part, { isRaw, decide: part.approver === approver && decide });
    if (part.role === "user" || !["text", "refusal"].includes(part.type)) return null;
    if (part.role === "agent") return staffView(part);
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

const staffView = ({ author, text }) =>
  h(
    "div.from-staff",
    {},
    h("p.author", {}, icon("person"), h("bdi", {}, author), badge(t("a person"), "good")),
    h("p.plain-text", { dir: "auto" }, text),
  );

function callView(turn, call, { isRaw, decide }) {
  const result = turn.parts.find((part) => part.type === "tool_result" && part.id === call.id);
  const needsApproval = call.state === "awaiting_approval";
  const shown = (value) => (isRaw ? h("pre.raw", {}, indented(value)) : h("div.structured", {}, valueView(value)));
  return h(
    "div.call",
    { class: needsApproval && "asking" },
    h(
      "details",
      { open: needsApproval },
      h("summary", {}, h("code", {}, call.name), stateBadge(call, Boolean(decide))),
      h("p.hint", {}, t("Arguments")),
      shown(call.arguments),
      result && [h("p.hint", {}, result.is_error ? t("Error") : t("Result")), shown(result.output)],
      call.decided_by && h("p.hint", {}, t("Decided by {name}", { name: call.decided_by })),
    ),
    needsApproval &&
      decide &&
      turn.status === "waiting" &&
      h("div.buttons", {}, button(t("Deny"), () => decide(call, false)), button(t("Approve"), () => decide(call, true), { class: "primary" })),
  );
}

function stateBadge({ state, approver }, mayDecide) {
  const [name, kind] = {
    awaiting_result: [t("waiting for a result")],
    awaiting_approval: [approver === "agent" ? t("needs approval by staff") : mayDecide ? t("needs your approval") : t("needs the user's approval")],
    running: [t("running")],
    done: [t("done"), "good"],
    failed: [t("failed"), "bad"],
    denied: [t("denied")],
    unknown: [t("outcome unknown"), "bad"],
  }[state];
  return badge(name, kind);
}
