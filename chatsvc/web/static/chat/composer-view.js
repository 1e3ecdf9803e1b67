// The message box, with its files, and who is answering.

import { ask } from "../shared/dialog.js";
import { $, h } from "../shared/dom.js";
import { describeWarning } from "../shared/errors.js";
import { t } from "../shared/language.js";
import { focusOn } from "../shared/page.js";
import { button, icon, iconButton, messageBox, noticeBox, select } from "../shared/widgets.js";

const CHARSETS = {
  "utf-8": "UTF-8",
  gb18030: "简体中文 (GBK)",
  big5: "繁體中文 (Big5)",
  cp932: "日本語 (Shift JIS)",
  cp949: "한국어 (EUC-KR)",
  cp1252: "Western (Windows-1252)",
  cp1250: "Central European (Windows-1250)",
  cp1251: "Кириллица (Windows-1251)",
};

const DOUBLE_CLICK_MS = 1000;
let stoppedAt = 0;

export function composerView(conversation) {
  const { draft, running } = conversation;
  const { text, files } = draft.value;
  function stop() {
    if (Date.now() - stoppedAt < DOUBLE_CLICK_MS) return; // by now, the button may be that of the next message in the queue
    stoppedAt = Date.now();
    focusOn("#message");
    return conversation.cancel(running);
  }

  function onpaste(event) {
    // What is copied from a document or a spreadsheet comes as text and as a picture of it. The text is what is meant.
    const has = (type) => event.clipboardData.types.includes(type);
    if (!event.clipboardData.files.length || has("text/rtf") || (has("text/plain") && has("text/html"))) return;
    event.preventDefault();
    draft.attach(event.clipboardData.files);
  }
  function onchange({ target }) {
    draft.attach([...target.files]);
    target.value = "";
  }

  return h(
    "div.column.foot",
    {},
    h("div", { role: "status" }, conversation.isWithHuman ? handoverView(conversation) : conversation.session?.needs_follow_up && followUpView(conversation)),
    h("div", { role: "alert" }, draft.uploads.map((upload) => upload.error && uploadView(draft, upload, upload.error))),
    draft.uploads.map((upload) => !upload.error && uploadView(draft, upload, draft.isWaiting ? t("Uploading… Your message will then be sent.") : t("Uploading…"))),
    h("div", { id: "file-warnings", role: "status" }, files.map((file) => warningView(draft, file))),
    h(
      "form.composer",
      { id: "composer", onsubmit: () => conversation.sendDraft() },
      files.length > 0 && h("div.files", {}, files.map((file) => attachedView(conversation, file))),
      h("input", { id: "files", type: "file", multiple: true, hidden: true, onchange }),
      iconButton("attach", t("Attach files"), () => $("files").click()),
      messageBox(t("Message"), text, (written) => draft.change({ text: written }), { id: "message", placeholder: t("Write a message"), onpaste }),
      // Stop has a place of its own, so that a double click on Send cannot land on it.
      running && h("button.round", { type: "button", "aria-label": t("Stop"), title: t("Stop"), onclick: stop }, icon("stop")),
      h("button.round.primary", { "aria-label": t("Send"), title: t("Send") }, icon("send")),
    ),
  );
}

/** Handlers with which an element takes the files that are dropped on it. */
export function dropHandlers({ draft }) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files") && !event.preventDefault();
  return { ondragover: hasFiles, ondrop: (event) => hasFiles(event) && draft.attach(event.dataTransfer.files) };
}

function handoverView(conversation) {
  const name = conversation.session.assignee;
  if (name) return noticeBox(t("You are talking to {name}, a person.", { name }));
  const withdraw = button(t("Back to the assistant"), () => conversation.withdrawRequestForPerson());
  return noticeBox(t("Waiting for a person. They will see what you write here."), {}, withdraw);
}

function followUpView(conversation) {
  const { contact } = conversation.session;
  const field = { label: t("Email address or phone number"), value: contact ?? "", attributes: { maxlength: 500, autocomplete: "email" } };
  const leave = () => ask({ title: t("How can we reach you?"), field, confirm: t("Save"), action: (text) => conversation.leaveContact(text) });
  const text = contact ? t("We will get back to you at {contact}.", { contact }) : t("Our team will get back to you.");
  return noticeBox(text, {}, button(contact ? t("Change") : t("Leave your contact"), leave));
}

const uploadView = (draft, upload, state) =>
  noticeBox(`${upload.name}: ${state}`, { isError: Boolean(upload.error) }, iconButton("close", t("Remove {name}", upload), () => draft.dismiss(upload)));

function warningView(draft, file) {
  const { name, charset, isCharsetChosen, warnings = [] } = file;
  const guess = charset && !isCharsetChosen && t("Its encoding was guessed to be {charset}.", { charset });
  const text = [guess, ...warnings.slice(guess ? 1 : 0).map(describeWarning)].filter(Boolean).join(" ");
  const menu = draft.guessed.has(file.file_id) && select({ [charset]: charset, ...CHARSETS }, charset, (it) => draft.reread(file, it), { "aria-label": t("Encoding") });
  return (text || menu) && noticeBox(`${name}: ${text}`, {}, menu);
}

function attachedView({ draft, files }, file) {
  const remove = () => (draft.detach(file), focusOn("#message"));
  return h("span.attached", { key: file.file_id }, files.view(file), iconButton("close", t("Remove {name}", file), remove));
}
