// A user's saved memories, as staff see them. Reading them is audited, so they are fetched only when asked for.

import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { when } from "../shared/format.js";
import { t } from "../shared/language.js";
import { PagedList, started } from "../shared/loading.js";
import { iconButton, progressOf } from "../shared/widgets.js";

export function memoriesView(transcript) {
  const { account, client, session, memories } = transcript;
  const fetch = (_, signal) => client.json("GET", "admin/memories", { query: { user: session.user }, signal });
  const ontoggle = (event) => event.target.open && (transcript.memories = started(new PagedList(fetch, (memory) => memory.id)));
  function remove({ id, text }) {
    const action = async () => (await client.json("DELETE", `admin/memories/${id}`), memories.remove(id));
    return ask({ title: t("Delete this memory?"), text, confirm: t("Delete"), isDangerous: true, action });
  }
  const item = (memory) =>
    h(
      "li",
      { key: memory.id },
      h("span.plain-text", { dir: "auto" }, memory.text, h("small", {}, `${when(memory.updated_at, account.timezone)} · ${memory.session_id ?? t("written by the user")}`)),
      account.may("agent") && iconButton("trash", t("Delete"), () => remove(memory)),
    );
  return h(
    "details",
    { ontoggle },
    h("summary.hint", {}, t("Saved memories")),
    memories && [progressOf(memories), memories.isLoaded && (memories.items.length ? h("ul", { id: "memories" }, memories.items.map(item)) : h("p.hint", {}, t("Nothing is saved.")))],
  );
}
