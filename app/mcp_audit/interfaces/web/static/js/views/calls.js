// The live list of calls.

import { href } from "../address.js";
import { get } from "../api.js";
import { h, redraw } from "../dom.js";
import { bytes, clip, plural } from "../format.js";
import { live } from "../live.js";
import { callName, elapsed, filterLink, matchedText, resourceUri, sessionLink, status, time } from "../parts/cells.js";
import { exportButton } from "../parts/export.js";
import { shortcuts } from "../parts/filter.js";
import { searchedText } from "../parts/find.js";
import { direction } from "../parts/frame.js";
import { listing } from "../parts/listing.js";
import { note } from "../parts/notices.js";
import { table } from "../parts/table.js";
import { both, terms, tone, without } from "../vocabulary.js";

const detail = (call) =>
  matchedText(call) ?? h(tone(call.status) === "bad" ? "span.error" : "span.dim", clip(call.error ?? resourceUri(call) ?? "", 300));

const COLUMNS = [
  { title: "Started", style: "time.medium", cell: (call) => time(call.started_at) },
  { title: "Call", style: "name", cell: (call) => [call.direction === "s2c" && direction(call), callName(call)] },
  { title: "Status", style: "state", cell: status },
  { title: "Duration", style: "number.roomy", cell: elapsed },
  { title: "Detail", style: "rest.wide", cell: detail },
  { title: "Server", style: "label.wide", cell: (call) => filterLink("server", call.server) },
  { title: "Caller", style: "label.medium", cell: (call) => filterLink("caller", call.caller) },
  { title: "Session", style: "short.wider", cell: (call) => sessionLink(call.session_id, { call: call.id }) },
  { title: "Result", style: "number.wider", cell: (call) => h("span.dim", bytes(call.response_bytes || null)) },
];

export const callTable = (label, find = "") =>
  table({ label, columns: COLUMNS, link: (call) => href(`calls/${call.id}`, { find }) });

/** The filter without the start of its period: a call that began earlier and is still pending is pending now. */
export const withoutSince = (q) => without(q, "since");

export const countCalls = async (q, signal) => (await get("stats", { q }, signal)).total.calls;

/** Points to the pending calls that only the filter's `since:` keeps out of the list. */
function noteEarlierPending(view) {
  const starts = terms(view.q).filter((term) => /^since:/i.test(term));
  if (!starts.length) return;
  const [element, all] = [h("div", { hidden: true }), both(withoutSince(view.q), "status:pending")];
  const draw = (left) =>
    left > 0 &&
    note(
      "warn",
      h("span", `Still pending from before this period: ${plural(left, "call")}.`),
      h("a", { href: href("calls", { q: all }) }, "Show all pending"),
    );
  async function load() {
    const left = await countCalls(both(all, `-${starts[0]}`, "-method:subscriptions/listen"), view.signal);
    element.hidden = !left;
    redraw(element, left, draw);
  }
  view.root.append(element);
  // The list reports a failing API.
  live({ signal: view.signal, failed: () => {} }, load, { every: 1500 });
}

export function callsView(view) {
  const statuses = { All: "", Failed: "status:error", Pending: "status:pending", Slow: "status:slow" };
  const controls = [shortcuts(view, ["status"], statuses), exportButton(view.q)];
  noteEarlierPending(view);
  return listing(view, { noun: "call", rows: callTable("Calls", searchedText(terms(view.q))), controls });
}
