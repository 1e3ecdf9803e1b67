// The account in a widget: the site's user, or else a guest, who is made only once they have written something.

import { ChatError, Client } from "../client.js";
import { claimGuest, claimsOf, guestToken, url, userOfHost } from "../shared/account.js";
import { Drafts } from "../shared/drafts.js";
import { isInView, settings, site, storage } from "../shared/host.js";
import { parseAnswer } from "../shared/json.js";
import { t } from "../shared/language.js";

const GUEST = "guest"; // `widget.js` reads it too
const CLAIMANT = "claimant"; // the user for whom `widget.js` has claimed the guest
const USER = "user";

/** Resolves to an account like that of `signIn`. */
export async function signInVisitor() {
  const first = await siteToken();
  const user = await userOf(first);
  const isUser = Boolean(first || user);
  const client = isUser ? new Client({ url, token: first && tokensOfUser(first), parse: parseAnswer }) : await guestClient();
  const me = isUser ? await client.json("GET", "me") : { ...settings.widget.guest.me, user: GUEST };
  const ofGuest = new Drafts(storage, { url, user: null });
  const drafts = isUser ? new Drafts(storage, { url, user: me.user }) : ofGuest;
  if (storage.getItem(CLAIMANT)) ofGuest.moveTo(new Drafts(storage, { url, user: storage.getItem(CLAIMANT) }));
  storage.removeItem(CLAIMANT);
  if (isUser) {
    if (storage.getItem(GUEST)) await claimGuest(client, storage.getItem(GUEST));
    storage.removeItem(GUEST);
    ofGuest.moveTo(drafts);
  }
  // Someone else may sign in to the site in another tab.
  const check = async () => (await userOf(await siteToken())) !== user && location.reload();
  addEventListener("storage", ({ key }) => key === USER && check().catch(() => {}));
  storage.setItem(USER, user);
  document.addEventListener("visibilitychange", () => isInView() && check().catch(() => {}));
  return { ...me, client, drafts, isGuest: !isUser, may: (scope) => me.scopes.includes(scope), signOut: null };
}

const userOf = async (token) => (token ? claimsOf(token)?.sub : site.isOwnOrigin && (await userOfHost())) || null;

async function siteToken() {
  const { token, hasFailed } = await site.token();
  if (hasFailed) throw new ChatError(0, { code: "unreachable" });
  return token;
}

/** If the site's user has changed, the page starts afresh, so that nothing of one user's goes to the next. */
function tokensOfUser(first) {
  let unused = first;
  return async () => {
    const token = unused ?? (await siteToken());
    unused = null;
    return claimsOf(token)?.sub === claimsOf(first)?.sub ? token : new Promise(() => location.reload());
  };
}

async function guestClient() {
  const { guest } = settings.widget;
  if (!guest) {
    console.error("chatsvc: give the widget a token, or let guests in with the setting guests.enabled.");
    throw Object.assign(new Error(t("Sign in on this site to use the chat.")), { status: 401 });
  }
  const renewed = storage.getItem(GUEST) && (await guestToken(storage.getItem(GUEST)));
  storage.setItem(GUEST, renewed);
  return new GuestClient(guest.profiles);
}

class GuestClient extends Client {
  #given = null;

  constructor(profiles) {
    super({ url, parse: parseAnswer });
    this.profiles = async ({ language }) => profiles[language];
    this.token = () => this.#nextToken();
  }

  /** Someone who is not a guest yet has nothing in any list. */
  json(method, path, options) {
    const isEmpty = method === "GET" && ["sessions", "memories"].includes(path) && !storage.getItem(GUEST);
    return isEmpty ? Promise.resolve({ items: [], next_cursor: null }) : super.json(method, path, options);
  }

  /** It is asked a second time only if the token was refused. */
  async #nextToken() {
    if ([null, this.#given].includes(storage.getItem(GUEST))) storage.setItem(GUEST, (await new Client({ url }).json("POST", "guests")).token);
    return (this.#given = storage.getItem(GUEST));
  }
}
