// Notices what staff or the service add to a conversation that the user is not looking at.

import { storage } from "../shared/host.js";

const KEY = "awaited"; // `widget.js` reads it too
const MAX_AWAITED = 20;

/** For each conversation that may get an answer later, how many turns it had when the user last saw it. */
const awaited = () => JSON.parse(storage.getItem(KEY)) ?? {};

export const isUnread = ({ id, turn_count }) => turn_count > (awaited()[id] ?? Infinity);
export const isAwaited = ({ id }) => id in awaited();

/** The user sees this conversation as it is now. */
export function markSeen(session, turns) {
  const mayGetAnswer = session.handler === "human" || session.needs_follow_up || turns.some((turn) => turn.notice_code === "awaiting_staff");
  keep(session.id, mayGetAnswer && session.turn_count);
}

export const forget = (id) => keep(id, false);

function keep(id, seen) {
  const { [id]: before = false, ...others } = awaited();
  const entries = [...Object.entries(others), ...(seen === false ? [] : [[id, seen]])];
  if (seen !== before) storage.setItem(KEY, JSON.stringify(Object.fromEntries(entries.slice(-MAX_AWAITED))));
}
