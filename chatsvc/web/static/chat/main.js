// The chat page. All of its state is in `state`, and the address says which conversation or screen is open:
// `#session=ID`, with `&prompt=NUMBER` for a turn's prompt or `&turn=NUMBER&q=WORDS` for a match; `#profile=NAME` for a new
// one; or `#view=data`. In a widget, the address is kept from one of the site's pages to the next.

import { signIn } from "../shared/account.js";
import { address, followAddress, go, linkTo } from "../shared/address.js";
import { connectionNotice } from "../shared/connection.js";
import { h } from "../shared/dom.js";
import { showCauses } from "../shared/errors.js";
import { titleOf } from "../shared/format.js";
import { branding, isInView, site, storage } from "../shared/host.js";
import { language, t } from "../shared/language.js";
import { keyed, Request, started } from "../shared/loading.js";
import { attempt, focusOn, isNarrow, notify, redraw, show } from "../shared/page.js";
import { promptFor, promptView } from "../shared/prompt-view.js";
import { iconButton, onEscape, progressOf, select } from "../shared/widgets.js";
import { composerView, dropHandlers } from "./composer-view.js";
import { Conversation } from "./conversation.js";
import { withUnsent } from "./outbox.js";
import { dataView, OwnData } from "./own-data.js";
import { Sidebar, sidebarView } from "./sidebar.js";
import { turnsView } from "./turns-view.js";
import { isUnread, markSeen } from "./unread.js";
import { signInVisitor } from "./visitor.js";

const state = { account: null, profiles: [], language: null, sidebar: null, conversation: null, prompt: null, ownData: null };

function route(place) {
  const { account, sidebar, conversation: before } = state;
  const isData = place.view === "data";
  sidebar.isOpen = false;
  state.ownData = keyed(state.ownData, isData, () => started(new OwnData(account)));
  state.conversation = keyed(before, !isData && (place.session || "new"), () => new Conversation(account, place.session, listeners));
  if (state.conversation !== before) focusOn(isData ? "#title" : "#message");
  state.conversation?.live?.show(Number(place.turn), place.q);
  if (site) account.drafts.set("place", place.session ? { session: place.session } : null);
  state.prompt = promptFor(place, state.conversation?.live, state.prompt);
}

const listeners = {
  profile: () => profile()?.name,
  isBeingDeleted: (id) => state.sidebar.deleting === id,
  offersPerson: () => profile()?.handover,
  onSession: (session) => state.sidebar.put(session),
  askForPerson: () => state.conversation.askForPerson(),
  onNamed(conversation, before) {
    if (conversation !== state.conversation) {
      if (before !== "new" && before === state.conversation?.name) go({ session: conversation.name }, { replace: true }); // it was reopened meanwhile
      return;
    }
    conversation.key = conversation.name;
    go({ session: conversation.name }, { replace: true });
  },
  onGone(conversation, { isExpected }) {
    state.sidebar.list.remove(conversation.id);
    if (conversation !== state.conversation) return;
    go({ profile: isExpected && conversation.session?.profile }, { replace: true });
    if (!isExpected) notify(t("That conversation was deleted, or is not yours. This is a new one."));
  },
};

/** That of the open conversation, or else the one chosen for a new one. */
function profile() {
  const named = (name) => state.profiles.find((it) => it.name === name);
  if (!state.conversation?.id) return named(address().profile) ?? (site?.options.profile && (named(site.options.profile) ?? { name: site.options.profile })) ?? named("default") ?? state.profiles[0];
  const name = state.conversation.session?.profile;
  return name && (named(name) ?? { name });
}

/** Their greetings are in the page's language. */
async function loadProfiles() {
  state.profiles = (await state.account.client.profiles({ language: (state.language = language()) })).items;
}

function sendAllUnsent() {
  const { account, conversation } = state;
  conversation?.outbox.sendAll();
  for (const id of withUnsent(account.drafts)) {
    if (id === conversation?.name) continue;
    const other = new Conversation(account, id, listeners);
    other.close();
    other.outbox.sendAll();
  }
}

function view() {
  const { account, sidebar, conversation, prompt, ownData } = state;
  const title = ownData ? t("Memories and data") : conversation.id ? (conversation.session ? titleOf(conversation.session) : "…") : t("New conversation");
  const isMenuOpen = sidebar.isOpen && isNarrow();
  if (state.language !== language()) attempt(loadProfiles);
  if (conversation?.live?.list.isLoaded && conversation.session && isInView()) markSeen(conversation);
  const unread = sidebar.list.items.filter(isUnread).length;
  document.title = `${unread ? `(${unread}) ` : ""}${title} · ${branding.name}`;
  return [
    sidebarView(sidebar, account, { currentId: conversation?.name, isMenuOpen }),
    h(
      "main",
      { tabindex: -1, inert: isMenuOpen || (Boolean(prompt) && isNarrow()), ...(conversation && dropHandlers(conversation)) },
      h(
        "header",
        {},
        iconButton("menu", t("Conversations"), () => sidebar.open(), { id: "menu", class: unread > 0 && "unread", "aria-expanded": isMenuOpen }),
        h("h1", { id: "title", tabindex: -1, dir: "auto" }, site && !ownData ? branding.name : title),
        conversation && headerControls(conversation),
        site && closeButton(),
      ),
      connectionNotice(),
      ownData ? dataView(ownData, () => sidebar.list.load()) : [turnsView(conversation, profile()), composerView(conversation)],
    ),
    prompt && promptView(prompt),
  ];
}

function headerControls(conversation) {
  const name = profile()?.name;
  const names = conversation.id ? [name] : state.profiles.map((it) => it.name);
  const choose = (chosen) => go({ profile: chosen }, { replace: true });
  const attributes = { id: "profile", "aria-label": t("Profile"), disabled: Boolean(conversation.id) };
  return [
    profile()?.handover && !conversation.isWithHuman && iconButton("person", t("Ask for a person"), () => conversation.askForPerson()),
    name && !site && select(Object.fromEntries(names.map((it) => [it, it])), name, choose, attributes),
  ];
}

const closeButton = () => iconButton("close", t("Close the chat"), site.close, { id: "close" });

async function start() {
  const hint = () => t("Paste a token. The command “chatsvc token NAME” prints one.");
  const account = (state.account ??= await (site ? signInVisitor() : signIn({ storage, key: "chatsvc.token", hint, allowsGuests: true })));
  showCauses(account.may("developer"));
  await loadProfiles();
  state.sidebar = new Sidebar(account);
  if (site) history.replaceState(null, "", linkTo(account.drafts.get("place") ?? {}));
  followAddress(route);
  show(view);
  addEventListener("online", sendAllUnsent);
  document.addEventListener("visibilitychange", () => (site?.isOpen && focusOn("#message"), redraw()));
}

if (site) {
  const starting = started(new Request(start));
  show(() => h("main", {}, h("header", {}, h("h1", {}, branding.name), closeButton()), h("div.scroll", {}, progressOf(starting))));
  addEventListener("keydown", onEscape(() => document.querySelector("dialog") ?? site.close()));
} else await attempt(start);
