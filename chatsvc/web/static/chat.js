// The chat page. The open session is named in the URL's fragment, so that a reload comes back to it.

import { Conversation } from "./conversation.js";
import { $, fill, h, latestOnly, reporting, submitOnEnter } from "./dom.js";
import { hidePrompt } from "./prompt-panel.js";
import { SessionList } from "./session-list.js";
import { fragment, signIn } from "./sign-in.js";

const { client, may } = await signIn({
  storage: localStorage,
  key: "chatsvc.token",
  hint: "Paste a token. The command “chatsvc token NAME” prints one.",
  guests: true,
});
const nextSignal = latestOnly();
const list = new SessionList(client, {
  onRenamed: (session) => session.id === conversation?.id && showTitle(session.title),
  onRemoved: (session) => session.id === conversation?.id && (location.hash = ""),
});
let profiles = [];
let conversation = null;
let creating = false;

async function route() {
  const signal = nextSignal();
  const id = fragment().get("session");
  conversation = null;
  for (const name of ["turns", "alert"]) $(name).replaceChildren();
  $("welcome").classList.remove("past");
  document.body.classList.remove("menu-open");
  hidePrompt();
  list.mark(id);
  showTitle("New conversation");
  showProfile();
  showState();
  $("message").focus();
  if (!id) return;
  conversation = open(id, signal);
  const session = await client.session(id);
  signal.throwIfAborted();
  showTitle(session.title);
  showProfile(session.profile);
  await conversation.load();
}

function open(id, signal) {
  const onChange = ({ stored } = {}) => (showState(), stored && reporting(() => list.load())());
  return new Conversation(client, id, { signal, onChange, isDeveloper: may("developer") });
}

async function send() {
  const message = $("message").value;
  if (!message.trim() || creating) return;
  if (!conversation) {
    const signal = nextSignal();
    creating = true;
    const session = await client.createSession({ profile: $("profile").value }).finally(() => (creating = false));
    signal.throwIfAborted();
    history.pushState(null, "", `#session=${session.id}`);
    conversation = open(session.id, signal);
    list.mark(session.id);
    showProfile(session.profile);
  }
  const { id } = conversation;
  const onStored = reporting(async () => {
    // The text stays in the box until it is stored, so that a refusal loses nothing.
    if ($("message").value.startsWith(message)) $("message").value = $("message").value.slice(message.length);
    const { title } = await client.session(id);
    if (id === conversation?.id) showTitle(title);
  });
  await conversation.send(message, { onStored });
}

function showTitle(title) {
  $("title").textContent = title || "Untitled";
  document.title = `${$("title").textContent} · chatsvc`;
}

/** Shows the choice of profile. With a name, it shows the open session's profile, which cannot be changed. */
function showProfile(name) {
  if (name || !$("profile").value) $("profile").value = name ?? profiles[0]?.name;
  $("profile").disabled = Boolean(name);
  const profile = profiles.find((it) => it.name === $("profile").value);
  $("description").textContent = profile?.description ?? "";
  $("greeting").textContent = profile?.greeting ?? "";
}

function showState() {
  const running = Boolean(conversation?.running);
  if (!running && document.activeElement === $("stop")) $("message").focus();
  document.body.classList.toggle("busy", Boolean(conversation?.busy));
  $("stop").hidden = !running;
  $("send").hidden = running;
}

$("composer").addEventListener("submit", reporting((event) => (event.preventDefault(), send())));
$("stop").addEventListener("click", reporting(() => conversation.stop()));
$("profile").addEventListener("change", () => showProfile());
for (const name of ["menu", "shade"]) $(name).addEventListener("click", () => document.body.classList.toggle("menu-open"));
$("sidebar").addEventListener("click", (event) => event.target.closest("a") && document.body.classList.remove("menu-open"));
addEventListener("hashchange", reporting(route));
submitOnEnter($("message"));

await reporting(async () => {
  profiles = (await client.profiles()).items;
  fill($("profile"), profiles.map(({ name }) => h("option", {}, name)));
  await Promise.all([route(), list.load()]);
})();
