// The results of `chatsvc replay`, each turn beside its original, and the suites of saved cases.

import { address, go, linkTo } from "../shared/address.js";
import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { describe } from "../shared/errors.js";
import { count, milliseconds, money, when } from "../shared/format.js";
import { t } from "../shared/language.js";
import { PagedList, started } from "../shared/loading.js";
import { badge, button, moreButton, noticeBox, progressOf } from "../shared/widgets.js";

const listOf = (client, path, keyOf) => started(new PagedList((cursor, signal) => client.json("GET", `admin/${path}`, { query: { cursor }, signal }), keyOf));

/** The list of replays, with the `results` of the one that is open. */
export const replaysFor = ({ client }, id) =>
  Object.assign(listOf(client, "replays", (it) => it.id), { id, results: id && listOf(client, `replays/${encodeURIComponent(id)}/results`, (it) => `${it.session_id} ${it.turn}`) });

const changeNames = () => ({
  failed: t("failed or recovered"),
  schema: t("schema"),
  hand_over: t("hand-over"),
  tools: t("tool calls"),
  arguments: t("arguments"),
  cut_off: t("cut off"),
  citations: t("citations"),
  reply: t("wording"),
});
const verdictNames = () => ({ candidate: t("the candidate is better"), original: t("the original is better"), tie: t("a tie"), undecided: t("undecided") });

export function replaysView(list, account) {
  const open = list.find(list.id);
  if (open) return [summaryView(open, account), progressOf(list.results), list.results.items.map((it) => pairView(open, it)), moreButton(list.results)];
  const item = (it) => h("li", { key: it.id }, h("a", { href: linkTo({ view: "replays", replay: it.id }) }, it.name), " ", h("small", {}, when(it.created_at, account.timezone), " · ", progressText(it)));
  const empty = h("p.hint", {}, t("There is no replay yet. The command “chatsvc replay --against FILE” makes one."));
  return [h("h2", {}, t("Replays")), progressOf(list), list.isLoaded && (list.items.length ? h("ul", {}, list.items.map(item)) : empty)];
}

const progressText = ({ summary }) => (summary ? t("{replayed} of {turns} turns replayed, {changed} changed", summary) : t("running"));

function summaryView(replay, { client, may }) {
  const { summary } = replay;
  async function remove() {
    const action = () => client.json("DELETE", `admin/replays/${replay.id}`);
    if (await ask({ title: t("Delete this replay?"), confirm: t("Delete"), isDangerous: true, action })) go({ view: "replays" });
  }
  const tile = (name, show) => h("div", {}, h("dt", {}, name), h("dd", {}, `${show(summary.original)} → ${show(summary.candidate)}`));
  const counted = (names, counts) => Object.entries(counts).map(([name, number]) => badge(`${names[name]} ${count(number)}`));
  return [
    h("h2", {}, replay.name),
    h("p", {}, progressText(replay), " ", summary && counted(changeNames(), summary.changes)),
    summary && [
      Object.keys(summary.model_labelled_verdicts).length > 0 && h("p", {}, t("Model-labelled:"), " ", counted(verdictNames(), summary.model_labelled_verdicts)),
      h(
        "dl.tiles.wide",
        {},
        tile(t("Cost"), (it) => money(it.cost)),
        tile(t("Tokens"), (it) => count(it.prompt_tokens + it.reply_tokens)),
        tile(t("First token"), (it) => milliseconds(it.mean_first_token_ms && Math.round(it.mean_first_token_ms))),
      ),
    ],
    may("admin") && button(t("Delete"), remove),
  ];
}

function pairView(replay, item) {
  const { session_id: session, turn, model_labelled_verdict: verdict } = item;
  const place = { ...address(), session, turn, prompt: null, candidate: null };
  const sideView = (title, side, prompt, note) =>
    h(
      "div",
      {},
      h("p.hint", {}, title, " · ", h("a", { href: linkTo({ ...place, prompt: turn, ...prompt }) }, t("Prompt")), ` · ${t("Tokens")} ${count(side.usage.prompt_tokens + side.usage.reply_tokens)}`),
      side.tool_calls.map((call) => h("p", {}, h("code", {}, `${call.name} ${JSON.stringify(call.arguments)}`))),
      h("p.plain-text", { dir: "auto" }, side.reply),
      side.cut_off && badge(t("cut off")),
      side.error && noticeBox(describe(side.error), { isError: true }),
      note && h("p.hint", {}, note),
    );
  return h(
    "section.pair",
    { key: `${session} ${turn}` },
    h("h3", {}, h("a", { href: linkTo(place), dir: "auto" }, item.message.slice(0, 300))),
    h("p", {}, item.changes.map((it) => badge(changeNames()[it], it !== "reply" && "bad")), verdict && badge(`${t("Model-labelled:")} ${verdictNames()[verdict]}`)),
    item.failures.map((it) => noticeBox(it, { isError: true })),
    item.skipped
      ? noticeBox(t("This turn could not be replayed."))
      : h(
          "div.sides",
          {},
          sideView(t("Original"), item.original),
          sideView(t("Candidate"), item.candidate, { candidate: replay.id }, item.ended_early && t("The original did not make this call, so the replay ended here.")),
        ),
  );
}
