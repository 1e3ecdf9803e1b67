// The part of a page's state that is in its address, so that Back, a reload and a shared link all bring it back.

import { site } from "./host.js";
import { notify, redraw } from "./page.js";

let onChange = () => {};

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The link to a place. Values that are empty are left out. */
export const linkTo = (place) => `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value))}`;

/** With `replace`, Back skips the place that is left. A widget adds nothing to its site's history. */
export function go(place, { replace = false } = {}) {
  const link = linkTo(place);
  history[replace || site || link === (location.hash || "#") ? "replaceState" : "pushState"](null, "", link);
  onChange();
}

/** Calls `route` with the place now, and again with the new and the old one after each change. */
export function followAddress(route) {
  let before = {};
  onChange = () => {
    const [from, to] = [before, (before = address())];
    notify();
    route(to, from);
    redraw();
  };
  addEventListener("hashchange", onChange);
  if (site) addEventListener("click", followLink);
  onChange();
}

function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link) return;
  event.preventDefault();
  go(Object.fromEntries(new URLSearchParams(link.hash.slice(1))));
}
