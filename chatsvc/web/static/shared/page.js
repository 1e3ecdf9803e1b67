// Runs a page. Its view is a function of its state, and is drawn again after every event and every answer.

import { $, h, render } from "./dom.js";
import { describe } from "./errors.js";
import { t } from "./language.js";
import { keepInView, keepingScrollPositions } from "./scrolling.js";
import { icon } from "./widgets.js";

const NARROW = matchMedia("(width < 60rem)");
const busyElements = new WeakSet();
let view = () => [];
let notice = null;
let wantedFocus = null;
let isDrawDue = false;
let isFrameDue = false;

/** Whether a panel covers the page, and does not stand beside it. */
export const isNarrow = () => NARROW.matches;

export function show(pageView) {
  view = pageView;
  redraw();
}

export function redraw() {
  if (!isDrawDue) queueMicrotask(draw);
  isDrawDue = true;
}

/** For changes that may come faster than the screen can show them. */
export function redrawSoon() {
  if (!isFrameDue) requestAnimationFrame(() => ((isFrameDue = false), redraw()));
  isFrameDue = true;
}

/** Moves the focus to an element once it is drawn, unless the user has done something else by then. */
export function focusOn(selector) {
  wantedFocus = selector;
  redraw();
}

/**
 * Shows a message over the page, until the user does something else. With no `text`, it only clears the last one.
 * `offer` is a button's label and its action.
 */
export function notify(text, { isError = false, offer } = {}) {
  notice = text && { text, isError, offer };
  redraw();
}

/** Runs `action`, and shows any error. Where trying again may help, it offers that. */
export async function attempt(action) {
  try {
    redraw();
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    if (error.status === undefined) reportError(error);
    const mayPass = error.status === 0 || error.status >= 500;
    notify(describe(error), { isError: true, offer: mayPass && [t("Retry"), action] });
  } finally {
    redraw();
  }
}

/** Draws into an element outside the page's view. */
export const drawInto = (element, ...children) => render(element, children, handle);

/** A button or a form whose action is under way ignores a second press. A handler that `isQuiet` causes no drawing. */
const handle = (handler) => (event) => {
  if (handler.isQuiet) return handler(event);
  if (event.type !== "click" && event.type !== "submit") return void attempt(() => handler(event));
  if (event.type === "submit") event.preventDefault();
  const element = event.currentTarget;
  if (busyElements.has(element) || element.ariaDisabled === "true") return;
  busyElements.add(element);
  notice = null;
  attempt(() => handler(event)).then(() => busyElements.delete(element));
};

function draw() {
  isDrawDue = false;
  const focused = [];
  for (let element = document.activeElement; element && element !== document.body; element = element.parentElement) focused.push(element);
  keepingScrollPositions(() => drawInto($("page"), view()));
  keepInView();
  drawInto($("alert"), notice && noticeView(notice));

  const wanted = wantedFocus && document.querySelector(wantedFocus);
  if (wanted && takesFocus(wanted)) wantedFocus = null;
  // If the focused element has gone, the nearest one around it takes over, so that the keyboard keeps its place.
  else if (document.activeElement === document.body) focused.some((element) => takesFocus(element, { preventScroll: true }));
}

function takesFocus(element, options) {
  element.focus(options);
  return document.activeElement === element;
}

const noticeView = ({ text, isError, offer }) =>
  h(
    "div.notice",
    { class: isError && "bad" },
    h("span", {}, text),
    offer && h("button", { onclick: () => void attempt(offer[1]) }, offer[0]),
    h("button.quiet", { "aria-label": t("Dismiss"), onclick: () => notify() }, icon("close")),
  );

NARROW.addEventListener("change", redraw);
for (const name of ["online", "offline", "storage", "languagechange"]) addEventListener(name, redraw);
for (const name of ["keydown", "pointerdown"]) addEventListener(name, () => (wantedFocus = null), true);
