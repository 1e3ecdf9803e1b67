// Saved cases: a turn, and what any new settings must do with it.

import { address, linkTo } from "../shared/address.js";
import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { t } from "../shared/language.js";
import { Request, started } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { iconButton, progressOf } from "../shared/widgets.js";

const kinds = () => ({ calls: t("Calls these tools"), does_not_call: t("Does not call these"), has: t("Has these texts"), lacks: t("Lacks these texts"), cites: t("Cites these sources") });
const suitePath = (suite) => `admin/suites/${encodeURIComponent(suite)}/cases`;
const casePath = (suite, session, turn) => `${suitePath(suite)}/${encodeURIComponent(session)}/${turn}`;
let lastSuite = "";

/** It begins with what the turn did itself. */
export async function saveCase(client, turn) {
  const own = (test, field) => [...new Set(turn.parts.filter(test).map((it) => it[field]))].join("\n");
  const values = { calls: own((it) => it.type === "tool_call", "name"), cites: own((it) => it.cited, "id") };
  const box = ([name, label]) => h("label.field", {}, label, h("textarea", { rows: 1, value: values[name] ?? "", oninput: (event) => (values[name] = event.target.value) }));
  async function action(suite) {
    const body = Object.fromEntries(Object.entries(values).map(([name, text]) => [name, text.split("\n").map((it) => it.trim()).filter(Boolean)]));
    if (!Object.values(body).flat().length) throw new Error(t("Give at least one expectation."));
    await client.json("PUT", casePath((lastSuite = suite.trim()), turn.session_id, turn.number), { body });
  }
  const field = { label: t("Suite"), value: lastSuite, attributes: { required: true, maxlength: 64, pattern: "[\\p{L}\\p{N}_][\\p{L}\\p{N}_ .\\-]*" } };
  const question = { title: t("Save as a case"), text: t("Write each expectation on a line of its own."), field, more: () => Object.entries(kinds()).map(box) };
  if (await ask({ ...question, confirm: t("Save"), action })) notify(t("It is saved in “{suite}”.", { suite: lastSuite }));
}

export function suitesFor({ client }) {
  const withCases = async ({ name }) => ({ name, cases: (await client.json("GET", suitePath(name))).items });
  return started(new Request(async (signal) => Promise.all((await client.json("GET", "admin/suites", { signal })).items.map(withCases))));
}

export function suitesView(suites, { client }) {
  function caseView(suite, { session_id: session, turn, expectations }) {
    const action = async () => (await client.json("DELETE", casePath(suite, session, turn)), suites.load());
    const remove = () => ask({ title: t("Delete this case?"), confirm: t("Delete"), isDangerous: true, action });
    const wanted = Object.entries(kinds()).flatMap(([name, label]) => (expectations[name].length ? [`${label}: ${expectations[name].join(", ")}`] : []));
    return h("li", {}, h("a", { href: linkTo({ ...address(), session, turn }) }, `${session} · ${turn}`), " ", wanted.join("; "), iconButton("trash", t("Delete"), remove));
  }
  const suiteView = ({ name, cases }) => h("details", { key: name }, h("summary", {}, `${name} (${cases.length})`), h("ul", {}, cases.map((it) => caseView(name, it))));
  const empty = h("p.hint", {}, t("To make one, open a transcript and save a turn as a case."));
  return [h("h2", {}, t("Suites")), progressOf(suites), suites.value && (suites.value.length ? suites.value.map(suiteView) : empty)];
}
