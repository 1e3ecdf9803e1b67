// Erasing a session or a user, and what is held under a user's name.

import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { t } from "../shared/language.js";
import { Request, started } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { button, noticeBox } from "../shared/widgets.js";

const count = (client, user, signal) => client.json("GET", "admin/users", { query: { user }, signal });
const inWords = (held) => t("Sessions {sessions}, turns {turns}, files {files}, memories {memories}, entries of usage {usage_entries}.", held);

/** Each resolves to a report for the user, or to false if they decline. */
export function eraseSession(client, { id }) {
  const text = t("Its turns, summaries and search entries go for good. This cannot be undone.");
  return erase(t("Erase the session {id}?", { id }), text, () => client.json("DELETE", `admin/sessions/${encodeURIComponent(id)}`));
}

export async function eraseUser(client, user) {
  const text = `${inWords(await count(client, user))} ${t("This cannot be undone.")}`;
  return erase(t("Erase everything of {user}?", { user }), text, () => client.json("DELETE", "admin/users", { query: { user } }));
}

async function erase(title, text, request) {
  let erased;
  const isDone = await ask({ title, text, confirm: t("Erase"), isDangerous: true, action: async () => (erased = await request()) });
  return isDone && t("Erased: sessions {sessions}, turns {turns}, files {files}, memories {memories}.", erased);
}

export const holdingsFor = ({ client }, user) => started(Object.assign(new Request((signal) => count(client, user, signal)), { user }));

/** A user who has deleted their conversations may still have memories, and their name in the ledger. */
export function holdingsView(holdings, account, onErased) {
  const { user, value } = holdings;
  async function onclick() {
    const report = await eraseUser(account.client, user);
    if (report) await Promise.all([notify(report), holdings.load(), onErased()]);
  }
  const isAny = value && Object.values(value).some(Boolean);
  return isAny && h("div", { id: "holdings" }, noticeBox(`${user}: ${inWords(value)}`, {}, account.may("admin") && button(t("Erase all of it"), onclick)));
}
