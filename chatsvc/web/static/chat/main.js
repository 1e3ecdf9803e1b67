// The chat page. All of its state is in `state`, and the address says which conversation or screen is open:
// `#session=ID`, with `&prompt=NUMBER` for a turn's prompt; `#profile=NAME` for a new one; or `#view=data`.

import { signIn } from "../shared/account.js";
import { address, followAddress, go } from "../shared/address.js";
import { connectionNotice } from "../shared/connection.js";
import { h } from "../shared/dom.js";
import { titleOf } from "../shared/format.js";
import { language, t } from "../shared/language.js";
import { keyed, started } from "../shared/loading.js";
import { attempt, focusOn, isNarrow, notify, show } from "../shared/page.js";
import { promptFor, promptView } from "../shared/prompt-view.js";
import { iconButton, select } from "../shared/widgets.js";
import { composerView, dropHandlers } from "./composer-view.js";
import { Conversation } from "./conversation.js";
import { withUnsent } from "./outbox.js";
import { dataView, OwnData } from "./own-data.js";
import { Sidebar, sidebarView } from "./sidebar.js";
import { turnsView } from "./turns-view.js";

const state = { account: null, profiles: [], language: null, sidebar: null, conversation: null, prompt: null, ownData: null };

function route(place) {
  const { account, sidebar, conversation: before } = state;
  const isData = place.view === "data";
  sidebar.isOpen = false;
  state.ownData = keyed(state.ownData, isData, () => started(new OwnData(account)));
  state.conversation = keyed(before, !isData && (place.session || "new"), () => new Conversation(account, place.session, listeners));
  if (state.conversation !== before) focusOn(isData ? "#title" : "#message");
  state.prompt = promptFor(place, state.conversation?.live, state.prompt);
}

const listeners = {
  profile: () => profile()?.name,
  isBeingDeleted: (id) => state.sidebar.deleting === id,
  offersPerson: () => profile()?.handover,
  onSession: (session) => state.sidebar.put(session),
  onCreated(conversation) {
    if (conversation !== state.conversation) return;
    conversation.key = conversation.id;
    go({ session: conversation.id }, { replace: true });
  },
  onGone(conversation) {
    state.sidebar.list.remove(conversation.id);
    go({}, { replace: true });
    notify(t("That conversation was deleted, or is not yours. This is a new one."));
  },
};

/** That of the open conversation, or else the one chosen for a new one. */
function profile() {
  const named = (name) => state.profiles.find((it) => it.name === name);
  if (!state.conversation?.id) return named(address().profile) ?? named("default") ?? state.profiles[0];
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
    if (id === conversation?.id) continue;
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
  document.title = `${title} · chatsvc`;
  return [
    sidebarView(sidebar, account, { currentId: conversation?.id, isMenuOpen }),
    h(
      "main",
      { tabindex: -1, inert: isMenuOpen || (Boolean(prompt) && isNarrow()), ...(conversation && dropHandlers(conversation)) },
      h(
        "header",
        {},
        iconButton("menu", t("Conversations"), () => sidebar.open(), { id: "menu", "aria-expanded": isMenuOpen }),
        h("h1", { id: "title", tabindex: -1, dir: "auto" }, title),
        conversation && headerControls(conversation),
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
    name && select(Object.fromEntries(names.map((it) => [it, it])), name, choose, attributes),
  ];
}

await attempt(async () => {
  const hint = () => t("Paste a token. The command “chatsvc token NAME” prints one.");
  state.account ??= await signIn({ storage: localStorage, key: "chatsvc.token", hint, allowsGuests: true });
  await loadProfiles();
  state.sidebar = new Sidebar(state.account);
  followAddress(route);
  show(view);
  addEventListener("online", sendAllUnsent);
});
