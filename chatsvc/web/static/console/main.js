// The console. All of its state is in `state`, and the address has the view, its filters and the open transcript.

import { signIn } from "../shared/account.js";
import { address, followAddress, linkTo } from "../shared/address.js";
import { connectionNotice } from "../shared/connection.js";
import { h } from "../shared/dom.js";
import { showCauses } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { keyed } from "../shared/loading.js";
import { attempt, focusOn, isNarrow, show } from "../shared/page.js";
import { promptFor, promptView } from "../shared/prompt-view.js";
import { brand, button, languageMenu } from "../shared/widgets.js";
import { suitesFor, suitesView } from "./cases.js";
import { holdingsFor, holdingsView } from "./erasure.js";
import { figuresFor, figuresView } from "./figures.js";
import { FilterForm, filtersOf, filtersView, queryOf } from "./filters.js";
import { Import, importView } from "./import.js";
import { Inbox, inboxView } from "./inbox.js";
import { collectionsFor, knowledgeView } from "./knowledge.js";
import { replaysFor, replaysView } from "./replays.js";
import { resultsFor, resultsView } from "./results.js";
import { Transcript } from "./transcript.js";
import { transcriptView } from "./transcript-view.js";

const state = { account: null, view: null, form: null, found: null, holdings: null, inbox: null, knowledge: null, replays: null, suites: null, import: null, transcript: null, prompt: null };

const views = () => ({
  inbox: t("Inbox"),
  sessions: t("Sessions"),
  turns: t("Turns"),
  stats: t("Statistics"),
  usage: t("Usage and cost"),
  replays: t("Replays"),
  knowledge: t("Knowledge"),
  ...(state.account.may("admin") && { import: t("Import") }),
});

function route(place, before) {
  const { account } = state;
  const view = (state.view = Object.hasOwn(views(), place.view) ? place.view : account.may("agent") && !account.may("admin") ? "inbox" : "sessions");
  const query = queryOf(view, place);
  const create = { sessions: resultsFor, turns: resultsFor, stats: figuresFor, usage: figuresFor }[view];
  const found = keyed(state.found, create && JSON.stringify([view, query, place.by]), () => create(account, view, query, place.by));
  if (found !== state.found) state.form = new FilterForm(account.client, place, () => state.found.load());
  state.found = found;
  state.holdings = keyed(state.holdings, view === "sessions" && place.user, () => holdingsFor(account, place.user));
  // The tab's title says how many are waiting, whatever the view.
  state.inbox = keyed(state.inbox, view === "inbox" || account.may("agent"), () => new Inbox(account.client));
  state.knowledge = keyed(state.knowledge, view === "knowledge", () => collectionsFor(account));
  state.replays = keyed(state.replays, view === "replays" && (place.replay ?? "all"), () => replaysFor(account, place.replay));
  state.suites = keyed(state.suites, view === "replays" && !place.replay, () => suitesFor(account));

  const order = view === "inbox" ? "desc" : "asc";
  state.transcript = keyed(state.transcript, place.session && `${place.session} ${order}`, () => new Transcript(account, place.session, order));
  state.transcript?.show(Number(place.turn), place.q);
  if (place.by !== before.by && view === before.view) focusOn("#by");
  if (place.session && !before.session) focusOn("#close-transcript");
  if (before.session && !place.session && place.view === before.view) focusOn(`#results a[data-place="${CSS.escape(`${before.session} ${before.turn ?? ""}`)}"]`);
  state.prompt = promptFor(place, state.transcript, state.prompt);
}

function view() {
  const { account, found, inbox, transcript, prompt } = state;
  const waiting = inbox?.countFor(account.user);
  const tab = ([name, label]) => h("a", { href: linkTo({ view: name, ...filtersOf(address()) }), "aria-current": name === state.view && "page" }, label);
  document.title = `${waiting ? `(${waiting}) ` : ""}${views()[state.view]} · chatsvc`;
  return [
    h(
      "main",
      { tabindex: -1, inert: Boolean(transcript) && isNarrow() },
      h(
        "header",
        {},
        brand("h1"),
        h("bdi.hint", { id: "user", title: account.user }, account.user),
        languageMenu(),
        account.signOut && button(t("Sign out"), account.signOut, { class: "quiet" }),
      ),
      connectionNotice(),
      h(
        "div.scroll",
        {},
        h("nav.tabs", { "aria-label": t("Views") }, Object.entries(views()).map(tab)),
        found && filtersView(state.form, state.view, account.timezone),
        h("div", { id: "results", key: found?.key ?? state.view, tabindex: -1 }, contentView()),
      ),
    ),
    transcript && transcriptView(transcript, { list: found?.items && found, isCovered: Boolean(prompt) && isNarrow() }),
    prompt && promptView(prompt),
  ];
}

function contentView() {
  const { account, found, inbox } = state;
  if (state.view === "inbox") return inboxView(inbox, account);
  if (state.replays) return [replaysView(state.replays, account), state.suites && suitesView(state.suites, account)];
  if (state.knowledge) return knowledgeView(state.knowledge, account);
  if (state.view === "import") return importView((state.import ??= new Import(account)));
  if (!found.items) return figuresView(found);
  return [state.holdings && holdingsView(state.holdings, account, () => found.load()), resultsView(found, account)];
}

await attempt(async () => {
  const hint = () => t("Paste a token for staff. The command “chatsvc token NAME --scope admin” prints one.");
  // This token can read everyone's conversations, so it is kept only for as long as the tab is open.
  state.account = await signIn({ storage: sessionStorage, key: "chatsvc.admin-token", hint, scope: "reviewer" });
  showCauses(state.account.may("admin"));
  followAddress(route);
  show(view);
});
