// The message box, with its files, and who is answering.

import { $, h } from "../shared/dom.js";
import { t } from "../shared/language.js";
import { focusOn } from "../shared/page.js";
import { button, icon, iconButton, messageBox, noticeBox } from "../shared/widgets.js";

export function composerView(conversation) {
  const { draft, running } = conversation;
  const { text, files } = draft.value;
  const stop = () => (focusOn("#message"), conversation.cancel(running));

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
    h("div", { role: "status" }, conversation.isWithHuman && handoverView(conversation)),
    h("div", { role: "alert" }, draft.uploads.map((upload) => upload.error && uploadView(draft, upload, upload.error))),
    draft.uploads.map((upload) => !upload.error && uploadView(draft, upload, t("Uploading…"))),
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

const uploadView = (draft, upload, state) =>
  noticeBox(`${upload.name}: ${state}`, { isError: Boolean(upload.error) }, iconButton("close", t("Remove {name}", upload), () => draft.dismiss(upload)));

function attachedView({ draft, files }, file) {
  const remove = () => (draft.detach(file), focusOn("#message"));
  return h("span.attached", { key: file.file_id }, files.view(file), iconButton("close", t("Remove {name}", file), remove));
}
