// The filters. Those in the address select what is shown and exported. The form holds only what is being typed.

import { address, go } from "../shared/address.js";
import { h } from "../shared/dom.js";
import { statusName } from "../shared/format.js";
import { t } from "../shared/language.js";
import { notify } from "../shared/page.js";
import { button, select } from "../shared/widgets.js";

const OF_ARCHIVE = ["q", "comment", "user", "profile", "metadata", "status", "rating", "from", "to", "session_id"];
const OF_TURNS = ["model", "profile_version", "tool", "error", "finish_reason", "handed_over"];
const OF_USAGE = ["user", "profile", "model", "purpose", "from", "to"];
const STATUSES = ["active", "archived", "deleted", "queued", "running", "waiting", "completed", "cancelled", "failed"];
const SESSION_ID = /^\S+_\d{8}_\d+$/;
const DAY_MS = 86_400_000;

const namesFor = (view) => (view === "usage" ? OF_USAGE : [...OF_ARCHIVE, ...OF_TURNS]);
const pick = (values, names) => Object.fromEntries(names.filter((name) => values[name]).map((name) => [name, values[name]]));

export const filtersOf = (place) => pick(place, [...OF_ARCHIVE, ...OF_TURNS, ...OF_USAGE]);

export const purposeNames = () => ({ turn: t("replies"), summary: t("summaries"), title: t("titles"), embedding: t("embeddings"), replay: t("replays") });

/** The filters of a place as the API takes them. The dates select by activity, and the last day is included. */
export function queryOf(view, place) {
  const { from, to, ...others } = pick(place, namesFor(view));
  const end = new Date(Date.parse(to) + DAY_MS).toJSON()?.slice(0, 10) ?? to;
  return view === "usage" ? { ...others, since: from, until: end } : { ...others, active_since: from, active_until: end };
}

export class FilterForm {
  /** `reload` is for a search that leaves the filters as they are. */
  constructor(client, place, reload) {
    Object.assign(this, { client, reload, values: filtersOf(place) });
  }

  async apply(view) {
    const [place, { hash }] = [address(), location];
    const values = filtersOf(Object.fromEntries(Object.entries(this.values).map(([name, value]) => [name, value.trim()])));
    if (values.metadata && !values.metadata.includes("=")) return notify(t("Give the metadata as a name and a value, such as shop=north."), { isError: true });
    if (values.from > values.to) return notify(t("The first date is after the last one."), { isError: true });
    // A session's ID may be pasted into either box. Text that only looks like one is searched for as usual.
    for (const name of view === "usage" ? [] : ["q", "user"]) {
      if (SESSION_ID.test(values[name]) && (await this.#exists(values[name]))) [values.session_id, values[name]] = [values[name], ""];
    }
    if (location.hash !== hash) return; // the user has moved on
    if (JSON.stringify(filtersOf(values)) !== JSON.stringify(filtersOf(place))) return go({ view, by: place.by, ...values });
    this.values = filtersOf(values);
    this.reload();
  }

  #exists(id) {
    return this.client.json("GET", `admin/sessions/${encodeURIComponent(id)}`).then(() => true, () => false);
  }
}

export function filtersView(form, view, timezone) {
  const input = (name, attributes) => h("input", { name, value: form.values[name] ?? "", oninput: (event) => (form.values[name] = event.target.value), ...attributes });
  const choice = (name, options) => select({ "": t("any"), ...options }, form.values[name] ?? "", (value) => ((form.values[name] = value), form.apply(view)), { name });
  const fields = {
    q: [t("Text"), input("q", { type: "search", maxlength: 200, placeholder: t("Words, or a session's ID") })],
    comment: [t("Comment"), input("comment", { maxlength: 200 })],
    user: [t("User"), input("user")],
    profile: [t("Profile"), input("profile")],
    model: [t("Model"), input("model")],
    purpose: [t("Purpose"), choice("purpose", purposeNames())],
    metadata: [t("Metadata"), input("metadata", { placeholder: t("name=value") })],
    status: [t("Status"), choice("status", Object.fromEntries(STATUSES.map((name) => [name, statusName(name)])))],
    rating: [t("Rating"), choice("rating", { up: t("up"), down: t("down") })],
    from: [t("Active from"), input("from", { type: "date" })],
    to: [t("Active through"), input("to", { type: "date" })],
    profile_version: [t("Version"), input("profile_version")],
    tool: [t("Tool"), input("tool")],
    error: [t("Error"), input("error")],
    finish_reason: [t("Ending"), choice("finish_reason", { stop: t("whole"), length: t("cut off"), content_filter: t("filtered") })],
    handed_over: [t("Handed over"), choice("handed_over", { true: t("yes"), false: t("no") })],
    session_id: [t("Session"), input("session_id")],
  };
  const isWide = (name) => name === "q" || name === "session_id";
  const showsAll = view === "usage" || form.isExpanded || OF_TURNS.some((name) => address()[name]);
  const names = namesFor(view).filter((name) => (name === "session_id" ? address().session_id : showsAll || !OF_TURNS.includes(name)));
  return [
    h(
      "form",
      { id: "filters", role: "search", onsubmit: () => form.apply(view) },
      names.map((name) => h("label.field", { key: name, class: isWide(name) && "wide" }, fields[name])),
      !showsAll && button(t("More filters"), () => (form.isExpanded = true)),
      h("button.primary", {}, t("Search")),
    ),
    h("p.hint", { id: "timezone" }, t("Dates and times are in {timezone}.", { timezone })),
  ];
}
