// Notices what staff or the service add to a conversation that the user is not looking at.

import { storage } from "../shared/host.js";
import { isUnderWay } from "../shared/live-session.js";

const KEY = "awaited"; // `widget.js` reads it too
const MAX_AWAITED = 20;

/** For each conversation that may get an answer later, how many turns it had when the user last saw it. */
const awaited = () => JSON.parse(storage.getItem(KEY)) ?? {};

export const isUnread = ({ id, turn_count }) => turn_count > (awaited()[id] ?? Infinity);
export const isAwaited = ({ id }) => id in awaited();

/** The user sees this conversation as it is now. Their own messages that are on their way are no news. */
export function markSeen({ session, turns, outbox }) {
  const { length: unsent } = outbox.messages;
  const isOpen = (turn) => isUnderWay(turn) || turn.notice_code === "awaiting_staff";
  const mayGetAnswer = unsent > 0 || session.handler === "human" || session.needs_follow_up || turns.some(isOpen);
  keep(session.id, mayGetAnswer && Math.max(session.turn_count, turns.at(-1)?.number ?? 0) + unsent);
}

export const forget = (id) => keep(id, false);

function keep(id, seen) {
  const { [id]: before = false, ...others } = awaited();
  const entries = [...Object.entries(others), ...(seen === false ? [] : [[id, seen]])];
  if (seen !== before) storage.setItem(KEY, JSON.stringify(Object.fromEntries(entries.slice(-MAX_AWAITED))));
}
