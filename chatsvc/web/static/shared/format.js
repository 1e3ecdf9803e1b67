// Numbers, times and states, in the page's language.

import { language, t } from "./language.js";

export const count = (number) => number.toLocaleString(language());
export const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
export const milliseconds = (time) => (time === null ? "–" : t("{count} ms", { count: count(time) }));

export function money(cost) {
  const digits = cost > 0 && cost < 1 ? { maximumSignificantDigits: 3 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return cost === null ? "–" : cost.toLocaleString(language(), digits);
}

export function bytes(size) {
  const [unit, amount] = size < 2 ** 20 ? ["KiB", size / 2 ** 10] : ["MiB", size / 2 ** 20];
  return `${amount.toLocaleString(language(), { maximumFractionDigits: 1 })} ${unit}`;
}

const formats = new Map();
export function when(time, timeZone) {
  const key = `${language()} ${timeZone}`;
  if (!formats.has(key)) formats.set(key, new Intl.DateTimeFormat(language(), { dateStyle: "medium", timeStyle: "short", timeZone }));
  return formats.get(key).format(new Date(time));
}

export function timeSince(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return t("under a minute");
  return minutes < 60 ? t("{minutes} min", { minutes }) : t("{hours} h {minutes} min", { hours: Math.floor(minutes / 60), minutes: minutes % 60 });
}

/** The name of a session's status, or a turn's. */
export const statusName = (status) =>
  ({
    active: t("active"),
    archived: t("archived"),
    deleted: t("deleted"),
    queued: t("queued"),
    running: t("running"),
    waiting: t("waiting"),
    completed: t("completed"),
    cancelled: t("cancelled"),
    failed: t("failed"),
  })[status];

export const titleOf = (session) => session.title || t("Untitled");
