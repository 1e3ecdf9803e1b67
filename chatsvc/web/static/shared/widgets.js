// Small views that both pages use.

import { h } from "./dom.js";
import { describe } from "./errors.js";
import { branding } from "./host.js";
import { language, LANGUAGES, setLanguage, t } from "./language.js";

const TOUCH = matchMedia("(pointer: coarse)");

export const icon = (name) => h("svg.icon", { "aria-hidden": true }, h("use", { href: `static/icons.svg#${name}` }));

export const iconButton = (name, label, onclick, attributes) =>
  h("button.quiet", { type: "button", title: label, "aria-label": label, onclick, ...attributes }, icon(name));

export const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);

/** `kind` is "good", "bad" or nothing. */
export const badge = (text, kind) => h("span.badge", { class: kind }, text);

export const noticeBox = (text, { isError = false } = {}, ...buttons) =>
  h("div.notice", { class: isError && "bad" }, h("span", {}, text), buttons);

export const brand = (tag) => h(`${tag}.brand`, {}, h("img", { src: branding.logo ?? "static/logo.svg", alt: "" }), branding.name);

/** Browsers offer the clipboard only on HTTPS and loopback. */
export function copyButton(label, text) {
  async function copy({ currentTarget }) {
    await navigator.clipboard.writeText(text);
    currentTarget.animate({ color: ["var(--accent)", "var(--accent)"], scale: [1.3, 1] }, 500);
  }
  return navigator.clipboard && iconButton("copy", label, copy);
}

/** `options` has the label of each value. */
export const select = (options, value, choose, attributes) =>
  h(
    "select",
    { value, onchange: (event) => choose(event.target.value), ...attributes },
    Object.entries(options).map(([name, label]) => h("option", { key: name, value: name }, label)),
  );

export const languageMenu = () => select(LANGUAGES, language(), setLanguage, { "aria-label": "Language 语言", class: "language" });

/**
 * A box for a message. Enter sends it, except while an input method is composing, which Safari marks only by the key
 * code, and on a touch screen, whose keyboard has no other way to break a line. Typing does not draw the page again.
 */
export function messageBox(label, value, write, attributes) {
  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229 || TOUCH.matches) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  const oninput = (event) => write(event.target.value);
  return h("textarea", { "aria-label": label, rows: 1, dir: "auto", value, oninput: quietly(oninput), onkeydown: quietly(onkeydown), ...attributes });
}

const quietly = (handler) => Object.assign(handler, { isQuiet: true });

/** A handler for `onkeydown`. */
export const onEscape = (action) =>
  quietly((event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    action();
  });

/** What stands in for a `Request` or a `PagedList` while it has nothing to show, or has failed. */
export function progressOf(source) {
  if (source.error) return h("div", { role: "alert" }, noticeBox(describe(source.error), { isError: true }, source.error.status !== 401 && button(t("Retry"), () => source.retry())));
  return !source.isLoaded && h("p.hint.loading", { role: "status" }, t("Loading…"));
}

export const moreButton = (list, label = t("Show more")) => list.cursor && !list.error && button(label, () => list.more(), { class: "more" });

export function saveFile(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
