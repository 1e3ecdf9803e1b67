// The controls with which staff take a session, answer in it, and close its case.

import { ask } from "../shared/dialog.js";
import { $, h } from "../shared/dom.js";
import { t } from "../shared/language.js";
import { focusOn } from "../shared/page.js";
import { button, icon, iconButton, messageBox, noticeBox } from "../shared/widgets.js";

export function staffView(transcript) {
  const { account, draft, session } = transcript;
  const [isMine, isHuman] = [session.assignee === account.user, session.handler === "human"];
  const take = async () => (await transcript.change({ handler: "human" }), focusOn("#reply"));
  const field = { drafts: account.drafts, name: `note ${session.id}`, tag: "textarea", label: t("Note"), attributes: { required: true, maxlength: 4000 } };
  const text = t("Neither the user nor the model sees it.");
  const addNote = () => ask({ title: t("Add a note"), text, field, confirm: t("Save"), action: (note) => transcript.addNote(note) });
  const buttons = [
    button(t("Add a note"), addNote),
    !isMine && button(t("Take over"), take),
    isHuman && button(t("Hand back"), () => transcript.change({ handler: "bot" })),
    session.needs_follow_up && button(t("Close the case"), () => transcript.change({ handler: "bot", needs_follow_up: false })),
  ];
  return h("div.foot", {}, noticeBox(stateOf(session, isMine), {}, buttons), (isHuman || draft.text !== "" || draft.files.length > 0) && replyForm(transcript));
}

function stateOf({ assignee, handler, needs_follow_up }, isMine) {
  if (assignee) return isMine ? t("You have this session.") : t("{name} has this session.", { name: assignee });
  if (handler === "human") return t("The user is waiting for a person.");
  return needs_follow_up ? t("The model has this session, and the user expects to hear from staff.") : t("The model has this session.");
}

function replyForm(transcript) {
  const { text, files } = transcript.draft;
  const remove = (file) => transcript.write({ files: files.filter((it) => it !== file) });
  const fileView = (file) => h("span.badge", { key: file.file_id }, file.name, iconButton("close", t("Remove {name}", file), () => remove(file)));
  function onchange({ target }) {
    const chosen = [...target.files];
    target.value = "";
    return transcript.attach(chosen);
  }
  return h(
    "form.composer",
    { onsubmit: () => transcript.send() },
    (files.length > 0 || transcript.uploading > 0) && h("div.files", {}, files.map(fileView), transcript.uploading > 0 && h("small", {}, t("Uploading…"))),
    h("input", { id: "files", type: "file", multiple: true, hidden: true, onchange }),
    iconButton("attach", t("Attach files"), () => $("files").click()),
    messageBox(t("Reply to the user"), text, (written) => transcript.write({ text: written }), { id: "reply", placeholder: t("Reply to the user") }),
    h("button.round.primary", { "aria-label": t("Send"), title: t("Send") }, icon("send")),
  );
}
