// Over HTTP/1.1, a browser gives all the tabs of one site six connections together. So only tabs in view hold one open.

import { isInView } from "./host.js";

/** Runs `task` whenever the tab is in view, until `signal` aborts. Its own signal also aborts when the tab is hidden. */
export function whileVisible(signal, task) {
  let run;
  function update() {
    run?.abort();
    if (isInView() && !signal.aborted) task((run = new AbortController()).signal);
  }
  document.addEventListener("visibilitychange", update, { signal });
  signal.addEventListener("abort", update);
  update();
}
