// The sessions that need staff, as they come and go.

import { watched } from "../shared/connection.js";
import { h } from "../shared/dom.js";
import { timeSince, titleOf } from "../shared/format.js";
import { t } from "../shared/language.js";
import { redraw } from "../shared/page.js";
import { badge, noticeBox, progressOf } from "../shared/widgets.js";
import { tableView } from "./table.js";

const CLOCK_MS = 10_000;

export class Inbox {
  entries = [];
  hasMore = false;
  isLoaded = false;
  error = null;
  #controller = new AbortController();
  #clock = setInterval(redraw, CLOCK_MS); // the waiting times grow

  constructor(client) {
    this.client = client;
    this.retry();
  }

  /** How many need something now that this member of staff can give. */
  countFor(user) {
    return this.entries.filter(({ session, awaits_approval }) => !session.assignee || (session.assignee === user && (session.waiting_since || awaits_approval))).length;
  }

  /** It listens in a hidden tab too, whose title then says how many are waiting. */
  async #listen() {
    try {
      for await (const { items, has_more } of this.client.inbox(watched(this.#controller.signal))) {
        Object.assign(this, { entries: items, hasMore: has_more, isLoaded: true });
        redraw();
      }
    } catch (error) {
      this.error = error;
      redraw();
    }
  }

  retry() {
    this.error = null;
    this.#listen();
  }

  close() {
    this.#controller.abort();
    clearInterval(this.#clock);
  }
}

export function inboxView(inbox, { user }) {
  const groups = Object.groupBy(inbox.entries, ({ session, awaits_approval }) => {
    if (session.assignee) return session.assignee === user ? "mine" : "others";
    return session.handler === "human" || awaits_approval ? "waiting" : "follow-ups";
  });
  const columns = [
    [t("Title"), ({ session }) => titleOf(session), "text"],
    [t("User"), ({ session }) => session.user],
    [t("Reason"), (it) => [it.awaits_approval && badge(t("needs approval by staff"), "bad"), it.session.handover_reason], "text"],
  ];
  const section = (id, title, ...more) => {
    const entries = groups[id] ?? [];
    return h(
      "section",
      { id },
      h("h2", {}, title, " ", badge(String(entries.length))),
      entries.length > 0 && tableView([...columns, ...more], entries, ({ session }) => ({ session: session.id })),
    );
  };
  const waited = [
    t("Waiting for"),
    ({ session, since, awaits_approval }) => (session.waiting_since || awaits_approval ? badge(timeSince(since), "bad") : h("small", {}, t("answered"))),
  ];
  return [
    progressOf(inbox),
    inbox.isLoaded && [
      inbox.hasMore && noticeBox(t("There are more than can be listed. Those that have waited longest are shown.")),
      section("waiting", t("Waiting"), waited),
      section("mine", t("With you"), waited),
      section("follow-ups", t("To follow up"), [t("Contact"), ({ session }) => session.contact], waited),
      section("others", t("With colleagues"), [t("Colleague"), ({ session }) => session.assignee], waited),
    ],
  ];
}
