// Building blocks for both pages. Strings always become text nodes, never markup.

export const $ = (id) => document.getElementById(id);

/** `h("p.note", { onclick }, "text")`. Children that are null or false are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), reporting(value));
    else if (value != null && (value !== false || name.startsWith("aria-"))) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

export const icon = (name) =>
  svg("svg", { class: "icon", "aria-hidden": true }, svg("use", { href: `static/icons.svg#${name}` }));

export const iconButton = (name, label, onclick, attributes) =>
  h("button.quiet", { type: "button", title: label, "aria-label": label, onclick, ...attributes }, icon(name));

export const count = (number) => number.toLocaleString("en");
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** Whatever the action throws is shown. A refused token leads back to signing in. */
export function reporting(action) {
  return async (...values) => {
    try {
      await action(...values);
    } catch (error) {
      if (error.name === "AbortError") return;
      if (error.status === 401) dispatchEvent(new CustomEvent("signedout", { detail: error.message }));
      else notify(error.message, { retry: error.status >= 0 && (() => action(...values)), kind: "bad" });
    }
  };
}

export function notify(text, { retry, kind = "plain" } = {}) {
  const dismiss = () => $("alert").replaceChildren();
  const again = retry && h("button", { onclick: () => (dismiss(), retry()) }, "Retry");
  fill($("alert"), h(`div.notice.${kind}`, {}, h("span", {}, text), again, iconButton("close", "Dismiss", dismiss)));
}

/** A modal question. Resolves to the field's text, or true if it has none, or null if it was declined. */
export function ask({ title, text, field, confirm, danger, required }) {
  const input = field && h("input", { "aria-label": field.label, autocomplete: "off", autofocus: true, ...field.attributes });
  const dialog = h("dialog", { "aria-label": title });
  const cancel = h("button", { type: "button", autofocus: !field, onclick: () => dialog.close() }, "Cancel");
  const accept = h(danger ? "button.danger" : "button.primary", { value: "yes" }, confirm);
  const buttons = h("div.buttons", {}, !required && cancel, accept);
  dialog.append(h("form", { method: "dialog" }, h("h2", {}, title), text && h("p", {}, text), input, buttons));
  document.body.append(dialog);
  dialog.showModal();
  input?.select();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? (input?.value ?? true) : null);
    }),
  );
}

/** Enter submits, except while an input method is composing. Safari marks that only by the key code. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** A list that grows a page at a time. `load` shows the next page, and `more` is its button, hidden at the end. */
export function pager(fetchPage, show) {
  let cursor = null;
  const more = h("button", { onclick: load }, "Show more");
  async function load() {
    const page = await fetchPage(cursor);
    show(page.items);
    more.hidden = !(cursor = page.next_cursor);
  }
  return { load, more };
}

/** Returns a function that gives out a signal, and aborts the one that it gave out before. */
export function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    return (controller = new AbortController()).signal;
  };
}
