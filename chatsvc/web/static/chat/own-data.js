// The screen on which users manage their saved memories, and export or delete all of their data.

import { ask } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { t } from "../shared/language.js";
import { PagedList } from "../shared/loading.js";
import { notify } from "../shared/page.js";
import { button, iconButton, progressOf, saveFile } from "../shared/widgets.js";

/** The list of memories. */
export class OwnData extends PagedList {
  constructor(account) {
    super(() => account.client.memories(), (memory) => memory.id);
    Object.assign(this, { account, client: account.client });
  }

  /** With no `memory`, it adds one. */
  write(memory) {
    const kept = { drafts: this.account.drafts, name: `memory ${memory?.id ?? "new"}` };
    const field = { ...kept, tag: "textarea", label: t("Memory"), value: memory?.text, attributes: { required: true } };
    const action = async (text) => this.put(await (memory ? this.client.editMemory(memory.id, text) : this.client.saveMemory(text)));
    return ask({ title: memory ? t("Edit this memory") : t("Add a memory"), field, confirm: t("Save"), action });
  }

  forget(memory) {
    const action = async () => (await this.client.removeMemory(memory.id), this.remove(memory.id));
    return ask({ title: t("Delete this memory?"), text: memory.text, confirm: t("Delete"), isDangerous: true, action });
  }

  async download() {
    notify(t("Preparing the export…"));
    saveFile(await this.client.exportData(), "my-data.jsonl");
    notify();
  }

  async deleteAll(onDeleted) {
    const text = t("All of your conversations, files and memories will be deleted. This cannot be undone.");
    const action = () => this.client.removeData();
    if (!(await ask({ title: t("Delete all of your data?"), text, confirm: t("Delete"), isDangerous: true, action }))) return;
    this.account.drafts.clear();
    await Promise.all([this.load(), onDeleted()]);
    notify(t("Your data has been deleted."));
  }
}

export function dataView(data, onDeleted) {
  const item = (memory) =>
    h(
      "li",
      { key: memory.id },
      h("span.plain-text", { dir: "auto" }, memory.text),
      iconButton("edit", t("Edit"), () => data.write(memory)),
      iconButton("trash", t("Delete"), () => data.forget(memory)),
    );
  return h(
    "div.scroll",
    { key: "data", tabindex: 0 },
    h(
      "div.column.own-data",
      {},
      h("h2", {}, t("Saved memories")),
      h("p.hint", {}, t("The assistant can be told these in any of your conversations.")),
      progressOf(data),
      data.isLoaded && (data.items.length ? h("ul", { id: "memories" }, data.items.map(item)) : h("p", {}, t("Nothing is saved."))),
      button(t("Add a memory"), () => data.write()),
      h("h2", {}, t("Your data")),
      h("p.hint", {}, t("The export has your conversations, files and memories, as lines of JSON.")),
      h("div.buttons", {}, button(t("Export my data"), () => data.download()), button(t("Delete my data"), () => data.deleteAll(onDeleted), { class: "danger" })),
    ),
  );
}
