// Which of a session's turns the page shows, and what an edit of each would replace.

import { hasCalls } from "../shared/turn-view.js";

/**
 * The turns to show. `turns` are those that are not superseded, oldest first.
 *
 * An edit hides what it replaces from the moment it starts, and a message that failed is hidden by its next try.
 */
export function shownTurns(turns) {
  const shown = [];
  for (const turn of turns) {
    if (turn.replaces && hasTakenEffect(turn)) while (shown.at(-1)?.number >= turn.replaces) shown.pop();
    else if (shown.length && isNextTry(turn, shown.at(-1))) shown.pop();
    shown.push(turn);
  }
  return shown;
}

/** Whether it was meant to replace a turn, and did not: it failed, or it is a regeneration that got no reply. */
export const isFailedEdit = (turn) => Boolean(turn.replaces) && !hasTakenEffect(turn);

/** The number of the turn that sending this one again replaces. An edit that failed still aims at the same turn. */
export const targetOf = (turn) => (isFailedEdit(turn) ? turn.replaces : turn.number);

function hasTakenEffect(turn) {
  return turn.status === "running" || hasCalls(turn) || (turn.status !== "failed" && !turn.withdrawn);
}

function isNextTry(turn, before) {
  if (before.status !== "failed" || hasCalls(before)) return false;
  const isRepeat = turn.message_id !== null && turn.message_id === before.message_id;
  return isRepeat || (turn.replaces === (before.replaces ?? before.number) && turn.message === before.message);
}
