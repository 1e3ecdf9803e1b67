// Says when the page has stopped hearing from the service, so that what it shows is not taken to be current.

import { h } from "./dom.js";
import { t } from "./language.js";
import { redraw } from "./page.js";

const cutOff = new Set();

/** The options for a listener of the client's, which ends with `signal`. */
export function watched(signal) {
  function onConnection(isConnected) {
    if (isConnected) cutOff.delete(signal);
    else cutOff.add(signal);
    redraw();
  }
  signal.addEventListener("abort", () => onConnection(true));
  return { signal, onConnection };
}

export const connectionNotice = () =>
  h("div.offline", { role: "status" }, navigator.onLine ? cutOff.size > 0 && t("Reconnecting. This page may be out of date.") : t("You are offline."));
