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

export function scrollToEnd() {
  for (const view of document.querySelectorAll("[data-follows]")) view.scrollTop = view.scrollHeight;
}

/** Null at the end. */
function placeIn(view) {
  if (view.scrollHeight - view.scrollTop - view.clientHeight < AT_END_PX) return null;
  const { top } = view.getBoundingClientRect();
  const turn = [...view.querySelectorAll(".turn")].find((it) => it.getBoundingClientRect().bottom > top);
  return { turn, top: turn?.getBoundingClientRect().top };
}
