// Imports a file into the archive. It goes on while other views are open.

import { h } from "../shared/dom.js";
import { describe } from "../shared/errors.js";
import { bytes, count } from "../shared/format.js";
import { t } from "../shared/language.js";
import { redraw } from "../shared/page.js";
import { noticeBox } from "../shared/widgets.js";

export class Import {
  file = null;
  user = "";
  profile = "default";
  isRunning = false;
  /** The counts and problems so far, with the `name` of their file and whether the import `isDone`. */
  progress = null;
  error = null;

  constructor(account) {
    this.account = account;
    addEventListener("beforeunload", (event) => this.isRunning && event.preventDefault());
  }

  async run() {
    if (this.isRunning) return;
    const { file, account } = this;
    const query = { user: this.user.trim(), profile: this.profile.trim(), stream: true };
    Object.assign(this, { isRunning: true, progress: null, error: null });
    try {
      const size = bytes(account.limits.request_bytes);
      if (file.size > account.limits.request_bytes) throw new Error(t("The file is larger than {size}. If it is a zip, unpack it and choose only its conversations.json. The command “chatsvc archive import” takes any size.", { size }));
      for await (const { event, data } of account.client.events("POST", "admin/import", { query, body: file })) {
        this.progress = { ...data, name: file.name, isDone: event === "done" };
        redraw();
      }
    } catch (error) {
      this.error = error;
    }
    this.isRunning = false;
  }
}

export function importView(job) {
  const { progress, isRunning } = job;
  const field = (label, name) => h("label.field", {}, label, h("input", { value: job[name], oninput: (event) => (job[name] = event.target.value) }));
  const choose = (event) => (job.file = event.target.files[0]);
  const problem = [job.error && describe(job.error), progress && !progress.isDone && t("The import was cut short. Run it again: what is there already is skipped.")];
  return h(
    "div.import",
    {},
    h("p", {}, t("Import an export of chatsvc, ChatGPT, Claude, DeepSeek, LibreChat or Open WebUI, or any list of messages. A second run adds nothing.")),
    h(
      "form",
      { onsubmit: () => job.run() },
      h("label.field", {}, t("File"), h("input", { type: "file", required: true, onchange: choose })),
      field(t("The user for conversations that name none (user)"), "user"),
      field(t("Profile"), "profile"),
      h("button.primary", { "aria-disabled": isRunning }, t("Import")),
    ),
    isRunning && h("label.field", {}, progress ? t("Importing…") : t("Uploading…"), h("progress", { key: Boolean(progress), ...(progress && { value: progress.share }) })),
    h("div", { role: "alert" }, !isRunning && problem.some(Boolean) && noticeBox(problem.filter(Boolean).join(" "), { isError: true })),
    progress && reportView(progress),
  );
}

function reportView({ name, counts, problems, isDone }) {
  const tiles = { imported: t("Imported"), skipped: t("Skipped"), refused: t("Refused"), turns: t("Turns"), memories: t("Saved memories"), ...(counts.articles && { articles: t("Knowledge") }) };
  const leftOut = Object.entries({
    system_messages_left_out: t("System messages"),
    messages_on_other_branches_left_out: t("Messages on other branches"),
    tool_messages_left_out: t("Tool messages"),
    attachments_left_out: t("Attachments"),
    other_parts_left_out: t("Other parts"),
  }).filter(([key]) => counts[key]);
  const figures = (entries) => h("dl.tiles", {}, entries.map(([key, label]) => h("div", {}, h("dt", {}, label), h("dd", {}, count(counts[key])))));
  return h(
    "section",
    { id: "report" },
    h("h2", { "aria-live": "polite" }, isDone ? t("Finished: {name}", { name }) : name),
    isDone && !Object.values(counts).some(Boolean) && noticeBox(t("The file has no conversations."), { isError: true }),
    figures(Object.entries(tiles)),
    leftOut.length > 0 && [h("h3", {}, t("Left out")), figures(leftOut)],
    problems.length > 0 && [h("h3", {}, t("Refused")), h("ul", {}, problems.map((it) => h("li", {}, it)))],
    counts.refused > problems.length && h("p.hint", {}, t("Only the first {count} problems are listed.", { count: problems.length })),
  );
}
