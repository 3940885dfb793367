// The list of sessions.

import { href } from "../address.js";
import { h } from "../dom.js";
import { clip, count, duration, instant } from "../format.js";
import { badge, filterLink, time } from "../parts/cells.js";
import { listing } from "../parts/listing.js";
import { table } from "../parts/table.js";

export const sessionState = (session) => [
  session.ended_at ? badge("ended") : badge("open", "good"),
  session.imported && badge("imported", "busy", "It came from a file. This recorder did not see the traffic."),
  session.inferred &&
    badge("inferred", "plain", "The protocol named no session. These calls share a server, caller and client."),
  session.replay_of && badge("replay", "busy"),
];

export const sessionLength = (session) =>
  duration(instant(session.ended_at ?? session.last_at) - instant(session.started_at));

export const sessionTitle = (session) => [
  h("span.dim", `${session.id} `),
  clip(session.client ?? "unnamed client", 200),
  h("span.dim", " → "),
  session.server,
];

const COLUMNS = [
  { title: "Started", style: "time.medium", cell: (session) => time(session.started_at) },
  { title: "Session", style: "name.rest", cell: sessionTitle },
  { title: "State", style: "states.wide", cell: sessionState },
  { title: "Caller", style: "label.medium", cell: (session) => filterLink("caller", session.caller) },
  {
    title: "Protocol",
    style: "states.wider",
    cell: (it) => h("span.dim", `${it.transport} ${it.protocol_version ?? ""}`),
  },
  { title: "Length", style: "number.wide", cell: sessionLength },
  { title: "Calls", style: "number", cell: (session) => count(session.calls) },
  {
    title: "Errors",
    style: "number",
    cell: (session) => h(session.errors ? "span.error" : "span.dim", count(session.errors)),
  },
];

export function sessionsView(view) {
  const rows = table({ label: "Sessions", columns: COLUMNS, link: (session) => href(`sessions/${session.id}`) });
  return listing(view, { noun: "session", rows });
}
