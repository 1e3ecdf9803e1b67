// Signs in: with a token from the address or from storage, as a guest, or by asking. A user who is signed in to the
// application that chatsvc is mounted in needs no token.

import { Client } from "../client.js";
import { address, linkTo } from "./address.js";
import { ask } from "./dialog.js";
import { Drafts } from "./drafts.js";
import { describe } from "./errors.js";
import { parseAnswer } from "./json.js";
import { t } from "./language.js";
import { languageMenu } from "./widgets.js";

// The service may be under a sub-path of its host.
export const url = new URL("../..", import.meta.url).href.replace(/\/$/, "");
// Set for the next load of this tab, which then asks for a token and does not let a new guest in.
const REASON = "chatsvc.reason";

/**
 * Resolves to the account: what `GET /me` says, with a `client`, the user's `drafts`, `may` and `signOut`.
 * The host's user counts only if they have `scope`.
 */
export async function signIn({ storage, key, hint, allowsGuests, scope }) {
  const reason = sessionStorage.getItem(REASON);
  if (reason === "") sessionStorage.removeItem(REASON); // after signing out, a reload lets a guest in as a new tab would
  const tabs = new BroadcastChannel(key);
  const before = storage.getItem(key);
  let token = takeTokenFromAddress() ?? before;
  addEventListener("hashchange", () => address().token && location.reload());
  // Another tab has signed in as someone else, or has renewed the token.
  let onStored = () => location.reload();
  addEventListener("storage", (event) => event.key === key && event.storageArea === storage && event.newValue && onStored(event.newValue));

  const isGuest = (its = token) => Boolean(claimsOf(its)?.guest);
  const ofHost = (!token || isGuest()) && (await userOfHost(scope));
  if (ofHost) token = undefined;
  else {
    if (allowsGuests && (token ? isGuest() : reason === null)) token = (await guestToken(token)) ?? token;
    if (!claimsOf(token)) token = await askForToken(token ? t("That is not a token.") : reason, hint);
  }
  // The guest's token is replaced only once their conversations are safe.
  if (isGuest(before) && !isGuest()) await claimGuest(new Client({ url, token }), before);
  if (token) storage.setItem(key, token);
  else if (isGuest(before)) storage.removeItem(key);
  sessionStorage.removeItem(REASON);

  // The page starts afresh, so that nothing of one user's is left for the next. The address and the drafts remain.
  function leave(why = "") {
    if (storage.getItem(key) === client.token) storage.removeItem(key);
    sessionStorage.setItem(REASON, why);
    location.reload();
    return new Promise(() => {});
  }
  const client = new AccountClient({ url, token, parse: parseAnswer }, (error) => leave(describe(error)));
  onStored = (stored) => (claimsOf(stored)?.sub === claimsOf(client.token)?.sub ? (client.token = stored) : location.reload());

  const me = await client.json("GET", "me");
  const drafts = new Drafts(storage, { url, user: me.user });
  if (isGuest(before) && !isGuest()) new Drafts(storage, { url, user: claimsOf(before).sub }).moveTo(drafts);
  const leaveForGood = () => (drafts.clear(), history.replaceState(null, "", "#"), leave());
  tabs.onmessage = ({ data: user }) => user === me.user && leaveForGood();

  async function signOut() {
    const loss = isGuest()
      ? t("You are a guest. Once you sign out, there is no way back to your conversations.")
      : drafts.names().length > 0 && t("Messages that you have not sent will be removed from this browser.");
    if (loss && !(await ask({ title: t("Sign out?"), text: loss, confirm: t("Sign out"), isDangerous: true }))) return;
    tabs.postMessage(me.user);
    leaveForGood();
  }
  return { ...me, client, drafts, isGuest: isGuest(), may: (scope) => me.scopes.includes(scope), signOut: ofHost ? null : signOut };
}

/** Whichever request the token is refused in, `onRefused` is called, and the request does not return. */
class AccountClient extends Client {
  constructor(options, onRefused) {
    super(options);
    this.onRefused = onRefused;
  }

  request(...values) {
    return super.request(...values).catch((error) => (error.status === 401 ? this.onRefused(error) : Promise.reject(error)));
  }
}

/** The user who is signed in to the application that chatsvc is mounted in, if there is one and they have `scope`. */
export const userOfHost = (scope) => new Client({ url }).json("GET", "me").then((me) => (!scope || me.scopes.includes(scope) ? me.user : null), unlessRefused);

/** Makes a guest's conversations the user's. Those of a guest whose token has expired are out of reach. */
export const claimGuest = (client, guest_token) =>
  client.json("POST", "guests/claim", { body: { guest_token } }).catch(unless("invalid_request", "forbidden"));

/** A guest's token is the only key to their conversations, so only the service's own verdict makes us give it up. */
const unless = (...codes) => (error) => (codes.includes(error.code) ? null : Promise.reject(error));

const unlessRefused = (error) => (error.status >= 400 && error.status < 500 ? null : Promise.reject(error));

/** A new guest's token, or this guest's renewed. Null if guests are not let in. */
export const guestToken = (token) => new Client({ url, token }).json("POST", "guests").then((guest) => guest.token, token ? unless("unauthorized", "forbidden") : unlessRefused);

async function askForToken(reason, hint) {
  let token;
  function action(text) {
    if (!claimsOf((token = text.trim()))) throw new Error(t("That is not a token."));
  }
  const field = { label: () => t("Token"), attributes: { type: "password", required: true } };
  const [title, text] = [() => t("Sign in"), () => `${reason ?? ""} ${hint()}`];
  await ask({ title, text, field, confirm: title, action, isRequired: true, extra: languageMenu });
  return token;
}

function takeTokenFromAddress() {
  const { token, ...place } = address();
  if (token) history.replaceState(null, "", linkTo(place));
  return token;
}

export function claimsOf(token) {
  try {
    const binary = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(binary, (byte) => byte.charCodeAt(0))));
  } catch {
    return null;
  }
}
