// Finds a token: in the URL's fragment, in storage, as a guest, or by asking. A user who is signed in to the
// application that chatsvc is mounted in needs none.

import { Client } from "./client.js";
import { $, ask } from "./dom.js";

// The service may be under a sub-path of its host.
const SERVICE_URL = new URL("..", import.meta.url).href.replace(/\/$/, "");

export async function signIn({ storage, key, hint, guests }) {
  const leave = (reason = "") => {
    storage.removeItem(key);
    sessionStorage.setItem("chatsvc.reason", reason);
    location.reload();
  };
  addEventListener("signedout", (event) => leave(event.detail));
  addEventListener("hashchange", () => fragment().has("token") && location.reload());
  $("sign-out").addEventListener("click", () => leave());

  const reason = sessionStorage.getItem("chatsvc.reason");
  sessionStorage.removeItem("chatsvc.reason");
  let token = takeFromFragment() ?? storage.getItem(key);
  const known = claimsOf(token);
  const ofHost = (!token || known?.guest) && (await new Client({ url: SERVICE_URL }).json("GET", "me").catch(() => null));
  if (ofHost) {
    $("sign-out").hidden = true;
    $("user").textContent = ofHost.user;
    return { client: new Client({ url: SERVICE_URL }), may: (name) => ofHost.scopes.includes(name) };
  }
  if (guests && (known ? known.guest : reason === null)) token = (await asGuest(known && token)) ?? token;
  while (!claimsOf(token)) {
    const field = { label: "Token", attributes: { type: "password", required: true } };
    const text = `${token ? "That is not a token." : (reason ?? "")} ${hint}`;
    token = (await ask({ title: "Sign in", text, field, confirm: "Sign in", required: true }))?.trim();
  }
  storage.setItem(key, token);

  const { sub, guest } = claimsOf(token);
  const client = new Client({ url: SERVICE_URL, token });
  // The scopes only decide what the page offers. If the token is refused, the page's first request reports that.
  const { scopes } = await client.json("GET", "me").catch(() => ({ scopes: [] }));
  $("user").textContent = guest ? "Guest" : sub;
  return { client, may: (name) => scopes.includes(name) };
}

export const fragment = () => new URLSearchParams(location.hash.slice(1));

function takeFromFragment() {
  const values = fragment();
  const token = values.get("token");
  values.delete("token");
  if (token) history.replaceState(null, "", location.pathname + (values.size ? `#${values}` : ""));
  return token;
}

const asGuest = (token) => new Client({ url: SERVICE_URL, token }).json("POST", "guests").then((guest) => guest.token, () => null);

function claimsOf(token) {
  try {
    const binary = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(binary, (byte) => byte.charCodeAt(0))));
  } catch {
    return null;
  }
}
