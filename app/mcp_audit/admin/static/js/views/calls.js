// The live list of calls.

import { href } from "../address.js";
import { h } from "../dom.js";
import { bytes, clip } from "../format.js";
import { callName, elapsed, filterLink, sessionLink, status, time } from "../parts/cells.js";
import { exportButton } from "../parts/export.js";
import { shortcuts } from "../parts/filter.js";
import { direction } from "../parts/frame.js";
import { listing } from "../parts/listing.js";
import { table } from "../parts/table.js";
import { tone } from "../words.js";

const detail = (call) =>
  h(tone(call.status) === "bad" ? "span.error" : "span.dim", clip(call.error ?? call.subject ?? "", 300));

const COLUMNS = [
  { title: "Started", style: "time.wide", cell: (call) => time(call.started_at) },
  { title: "Call", style: "name", cell: (call) => [call.direction === "s2c" && direction(call), callName(call)] },
  { title: "Status", style: "state", cell: status },
  { title: "Duration", style: "number", cell: elapsed },
  { title: "Detail", style: "rest.wide", cell: detail },
  { title: "Server", style: "label.wide", cell: (call) => filterLink("server", call.server) },
  { title: "Caller", style: "label.wide", cell: (call) => filterLink("caller", call.caller) },
  { title: "Session", style: "short.wider", cell: (call) => sessionLink(call.session_id, { call: call.id }) },
  { title: "Result", style: "number.wider", cell: (call) => h("span.dim", bytes(call.response_bytes || null)) },
];

export const callTable = (label) => table({ label, columns: COLUMNS, link: (call) => href(`calls/${call.id}`) });

export function callsView(view) {
  const statuses = { All: "", Failed: "status:error", Pending: "status:pending", Slow: "status:slow" };
  const controls = [shortcuts(view, ["status"], statuses), exportButton(view.q)];
  return listing(view, { noun: "call", rows: callTable("Calls"), controls });
}
