// Puts the service's errors into words for the person who sees them. Its own messages are for developers: they are in
// English, and name fields and commands.

import { t } from "./language.js";

let showsCauses = false;

/** For a developer or an admin, the service's own message follows wherever it says more. */
export const showCauses = (value) => (showsCauses = value);

// These say all that anyone needs.
const whole = () => ({
  unreachable: t("The service cannot be reached."),
  stale_request: t("The conversation has changed in another window, so nothing was replaced."),
  session_busy: t("Wait until the reply has ended."),
  not_waiting: t("That has been decided already."),
  already_settled: t("A request has been decided since, so that part of the conversation stays as it is. Write a new message."),
  handed_over: t("Messages cannot be changed while a person has the conversation."),
  interrupted: t("The service stopped before the reply was finished."),
  already_assigned: t("A colleague has this session."),
});

const summaries = () => ({
  unauthorized: t("Please sign in again."),
  forbidden: t("You are not allowed to do that."),
  not_found: t("It was not found."),
  invalid_request: t("The request was refused."),
  message_too_long: t("The message is too long."),
  request_too_large: t("It is too large."),
  rate_limited: t("Too many requests. Wait a moment."),
  queue_full: t("Too many requests. Wait a moment."),
  quota_exceeded: t("Your allowance is used up."),
  model_error: t("The model failed to answer."),
  model_timeout: t("The model took too long."),
  storage_unavailable: t("The database is not available."),
  overloaded: t("The service is busy."),
});

const fileFaults = () => ({
  empty: t("It is empty."),
  type: t("This type of file cannot be read. Send a picture, a PDF, an Office document or a text."),
  old_format: t("It has a password or an old format. Save it as a PDF, and send that."),
  password: t("It has a password. Send a copy without one."),
  damaged: t("It is damaged, and cannot be read."),
  too_large: t("It is too large to be read."),
  encoding: t("Its text cannot be read. Save it as UTF-8, and send it again."),
  scanned: t("It has only scanned pages, which the assistant cannot read."),
});

export function describe({ code, message, cause, status }) {
  if (whole()[code]) return whole()[code];
  // The page's own errors are worded already, and so are a hook's and a budget's.
  if ((!code && !(status >= 402)) || code === "blocked" || code === "budget_exceeded") return message;
  return withCause(fileFaults()[cause] ?? summaries()[code] ?? t("Something went wrong."), message);
}

/** Whether this try has certainly stored nothing. An earlier one under the same key may have. */
export const wasRefused = ({ status, code }) => (status >= 400 && status < 500 && status !== 408) || code === "hook_failed";

export function describeNotice({ notice, notice_code }) {
  return ["too_many_steps", "no_reply"].includes(notice_code) ? withCause(t("The assistant could not finish its answer."), notice) : notice;
}

/** A warning about how a file was read. */
export function describeWarning(warning) {
  const [, pages] = /^These pages are scans[^:]*: ([^.]*)/.exec(warning) ?? [];
  if (pages) return t("These pages are scans, which the assistant may not be able to read: {pages}.", { pages });
  const [, names] = /^Its attachments[^:]*: (.*)\./s.exec(warning) ?? [];
  if (names) return t("Its attachments were not read: {names}.", { names });
  return /pictures|charts/.test(warning) ? t("Its pictures and charts were not read.") : withCause(t("Part of it was not read."), warning);
}

const withCause = (words, cause) => (showsCauses ? `${words} (${cause})` : words);
