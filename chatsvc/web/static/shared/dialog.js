// A modal question.

import { h } from "./dom.js";
import { describe } from "./errors.js";
import { t } from "./language.js";
import { drawInto } from "./page.js";
import { button, noticeBox } from "./widgets.js";

/**
 * Resolves to true once the user has confirmed and `action` has succeeded, or to false if they decline.
 *
 * `action` is given the text of the `field`. If it fails, the dialog stays open with the error and the text.
 * A field with `drafts` keeps its text there under its `name` until the dialog is closed, in case the page is reloaded.
 * A dialog that is `required` cannot be declined. `more` is a view of further fields, and `extra` one for the start of its row of buttons.
 */
export function ask({ title, text, field, more, confirm, action, isDangerous, isRequired, extra }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const opener = document.activeElement;
  const worded = (words) => (typeof words === "function" ? words() : words); // a function follows a change of language
  let [value, error, isBusy] = [field?.drafts?.get(field.name) ?? field?.value ?? "", null, false];

  async function onsubmit() {
    [error, isBusy] = [null, true];
    draw();
    try {
      await action?.(value);
      dialog.close("yes");
    } catch (failure) {
      error = failure;
    }
    isBusy = false;
    draw();
  }

  function draw() {
    const oninput = (event) => ((value = event.target.value), field.drafts?.set(field.name, value));
    const input = field && h(field.tag ?? "input", { autocomplete: "off", autofocus: true, ...field.attributes, value, oninput });
    dialog.ariaLabel = worded(title);
    drawInto(
      dialog,
      h(
        "form",
        { onsubmit, onchange: draw },
        h("h2", {}, worded(title)),
        text && h("p", {}, worded(text)),
        field && h("label.field", {}, worded(field.label), input),
        more?.(),
        error && h("div", { role: "alert" }, noticeBox(describe(error), { isError: true })),
        h(
          "div.buttons",
          {},
          extra?.(),
          !isRequired && button(t("Cancel"), () => dialog.close(), { autofocus: !field, "aria-disabled": isBusy }),
          h("button", { class: isDangerous ? "danger" : "primary", "aria-disabled": isBusy }, worded(confirm)),
        ),
      ),
    );
  }

  draw();
  dialog.showModal();
  dialog.querySelector("input")?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      // Escape closes any dialog. One that is at work comes back, since its outcome must be seen.
      if (dialog.returnValue !== "yes" && (isRequired || isBusy)) return dialog.showModal();
      dialog.remove();
      field?.drafts?.set(field.name, null);
      if (document.activeElement === document.body) opener?.focus();
      resolve(dialog.returnValue === "yes");
    };
  });
}
