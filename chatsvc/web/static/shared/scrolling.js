// Keeps the reader's place in a list of turns while it grows at either end.

const AT_END_PX = 40;

/** Runs `change`. An element with `data-follows` that was scrolled to its end stays there, or else keeps its first turn in view. */
export function keepingScrollPositions(change) {
  const places = new Map([...document.querySelectorAll("[data-follows]")].map((view) => [view, placeIn(view)]));
  change();
  for (const view of document.querySelectorAll("[data-follows]")) {
    const place = places.get(view);
    if (!place) view.scrollTop = view.scrollHeight;
    else if (place.turn?.isConnected) {
      const moved = place.turn.getBoundingClientRect().top - place.top;
      if (moved) view.scrollTop += moved;
    }
  }
}

let shown = null;

/** Marks these words in a turn, and holds it in view, while the turns around it are still taking shape, until the user scrolls. */
export function showTurn(number, search = "") {
  shown = number ? { id: `turn-${number}`, words: search.toLowerCase().split(/\s+/).filter(Boolean), isHeld: true } : null;
  CSS.highlights?.clear();
}

export function keepInView() {
  const turn = shown && document.getElementById(shown.id);
  if (!turn) return;
  const ranges = [...rangesOf(turn, shown.words)];
  CSS.highlights?.set("match", new Highlight(...ranges));
  if (!shown.isHeld) return;
  const view = turn.closest(".scroll");
  const distanceTo = (it) => it.getBoundingClientRect().top - view.getBoundingClientRect().top;
  view.scrollTop += Math.max(distanceTo(turn), ranges.length ? distanceTo(ranges[0]) - view.clientHeight / 2 : -Infinity);
}

function* rangesOf(element, words) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  for (let node; words.length && (node = walker.nextNode()); ) {
    for (const word of words) {
      const start = node.data.toLowerCase().indexOf(word);
      if (start < 0 || start + word.length > node.length) continue;
      const range = new Range();
      range.setStart(node, start);
      range.setEnd(node, start + word.length);
      yield range;
    }
  }
}

const letGo = () => shown && (shown.isHeld = false);
for (const name of ["wheel", "pointerdown", "keydown"]) addEventListener(name, letGo, { capture: true, passive: true });

export function scrollToEnd() {
  letGo();
  for (const view of document.querySelectorAll("[data-follows]")) view.scrollTop = view.scrollHeight;
}

/** Null at the end. */
function placeIn(view) {
  if (view.scrollHeight - view.scrollTop - view.clientHeight < AT_END_PX) return null;
  const { top } = view.getBoundingClientRect();
  const turn = [...view.querySelectorAll(".turn")].find((it) => it.getBoundingClientRect().bottom > top);
  return { turn, top: turn?.getBoundingClientRect().top };
}
