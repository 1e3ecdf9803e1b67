// Puts the service's errors into words. Its own messages are in English, so other languages get a sentence before them.

import { language, t } from "./language.js";

// These say all that a user needs.
const replacements = () => ({
  unreachable: t("The service cannot be reached."),
  stale_request: t("The conversation has changed in another window, so nothing was replaced."),
  session_busy: t("Wait until the reply has ended."),
  not_waiting: t("That has been decided already."),
  handed_over: t("Messages cannot be changed while a person has the conversation."),
  interrupted: t("The service stopped before the reply was finished."),
});

const summaries = () => ({
  unauthorized: t("Please sign in again."),
  forbidden: t("You are not allowed to do that."),
  not_found: t("It was not found."),
  invalid_request: t("The request was refused."),
  invalid_file: t("This file cannot be used."),
  message_too_long: t("The message is too long."),
  request_too_large: t("It is too large."),
  rate_limited: t("Too many requests. Wait a moment."),
  queue_full: t("Too many requests. Wait a moment."),
  quota_exceeded: t("Your allowance is used up."),
  already_assigned: t("A colleague has this session."),
  model_error: t("The model failed to answer."),
  model_timeout: t("The model took too long."),
  storage_unavailable: t("The database is not available."),
  overloaded: t("The service is busy."),
});

export function describe({ code, message }) {
  if (replacements()[code]) return replacements()[code];
  // A hook that blocks a message has chosen its own words for the user.
  if (language() === "en" || !code || code === "blocked" || code === "budget_exceeded") return message;
  return `${summaries()[code] ?? t("Something went wrong.")}（${message}）`;
}
