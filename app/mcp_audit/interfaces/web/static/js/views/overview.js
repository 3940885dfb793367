// Totals, charts, the calls that hang, and figures for each tool.

import { go, href } from "../address.js";
import { get } from "../api.js";
import { fill, h, redraw } from "../dom.js";
import { bytes, clip, compact, count, duration, instant, percent, plural } from "../format.js";
import { live } from "../live.js";
import { callName, panel } from "../parts/cells.js";
import { chart, logarithmic } from "../parts/chart.js";
import { exportButton } from "../parts/export.js";
import { shortcuts, toolbar } from "../parts/filter.js";
import { nothingMatches, nothingRecorded } from "../parts/notices.js";
import { csvButton, groupingChoice, reportTable } from "../parts/report.js";
import { table } from "../parts/table.js";
import { both, term, tone, without, vocabulary } from "../vocabulary.js";
import { callTable, countCalls, withoutSince } from "./calls.js";

const PERIODS = { "5 min": "since:5m", "1 h": "since:1h", "24 h": "since:24h", "7 d": "since:7d", All: "" };
const HANGING = "status:pending status:slow";
const MAX_HANGING = 5;
const MAX_TOOLS = 200;

const figure = (title, field, format, style = "", help = null) => ({
  title,
  help,
  style: `number.${style}`,
  cell: (row) => format(row[field], row),
  sortBy: (row) => row[field],
});
const decade = (ms) => (ms < 1000 ? duration(ms) : `${count(ms / 1000)} s`);
const latency = (ms) => h(ms >= vocabulary.slow_ms ? "span.slow" : "span", duration(ms));
const errors = (value, row) =>
  value ? h("span.error", h("small.wide", `${percent(value, row.calls)} `), count(value)) : h("span.dim", "0");

const COLUMNS = [
  {
    title: "Tool",
    style: "name.rest",
    cell: (row) => (row.tool ? callName(row) : h("span.dim", callName(row))),
    sortBy: callName,
  },
  { title: "Server", style: "label.wide", cell: (row) => clip(row.server, 200), sortBy: (row) => row.server },
  figure("Calls", "calls", count),
  figure("Errors", "errors", errors, "roomy"),
  figure("p50", "p50_ms", latency, "wide"),
  figure("p95", "p95_ms", latency),
  figure("p99", "p99_ms", latency, "wide"),
  figure("Definition", "definition_bytes", bytes, "roomy.wide", "The size of the tool's entry in tools/list"),
  figure("Results", "response_bytes", bytes, "wide", "The size of all its answers"),
  figure("Est. tokens", "response_tokens_estimate", compact, "roomy.wider", "Of its answers, estimated at 4 bytes a token"),
];

function tiles({ total, statuses }, pending, q) {
  const earlier = pending - total.pending;
  const tile = (title, value, detail, filter, style = "", scope = q) =>
    h(
      `a.panel.tile.${style}`,
      { href: href("calls", { q: both(scope, filter) }) },
      h("span", title),
      h("b", value),
      h("small", detail),
    );
  const [worst] = Object.keys(statuses).filter((status) => tone(status) === "bad");
  return [
    tile("Calls", count(total.calls), `${bytes(total.request_bytes)} sent, ${bytes(total.response_bytes)} received`),
    tile(
      "Failed",
      count(total.errors),
      worst ? `${percent(total.errors, total.calls)}, most often ${worst}` : "No failures",
      "status:error",
      worst && "bad",
    ),
    tile(
      "Pending",
      count(pending),
      earlier > 0 ? `${count(earlier)} from before this period` : "Not answered yet",
      "status:pending",
      "",
      withoutSince(q),
    ),
    tile(
      "Latency, p95",
      duration(total.p95_ms),
      `p50 ${duration(total.p50_ms)}, p99 ${duration(total.p99_ms)}`,
      total.p95_ms && `duration:>=${total.p95_ms}ms`,
    ),
  ];
}

function charts(q) {
  const opener = (filter) => (point, step) => {
    const until = new Date(instant(point.start) + step * 1000).toISOString().replace(".000", "");
    go(href("calls", { q: both(without(q, "since", "until"), filter, `since:${point.start} until:${until}`) }));
  };
  const percentile = (label) => ({ label, style: label, value: (point) => point[`${label}_ms`] });
  const rate = { label: "calls a minute", style: "busy", value: (point, step) => (60 * point.calls) / step };
  const failures = { label: "failed calls", style: "bad", value: (point) => point.errors };
  return [
    chart({ title: "Rate", shape: "bars", series: [rate], format: compact, open: opener() }),
    chart({
      title: "Failures",
      shape: "bars",
      series: [failures],
      format: count,
      axis: compact,
      open: opener("status:error"),
    }),
    chart({
      title: "Latency",
      shape: "line",
      series: ["p50", "p95", "p99"].map(percentile),
      format: duration,
      axis: decade,
      scaleFor: logarithmic,
      open: opener(),
    }),
  ];
}

function toolTable(q, by) {
  if (by) {
    const columns = COLUMNS.filter(({ title }) => !["Tool", "Server", "Definition"].includes(title));
    return reportTable(q, by, { columns, order: "-calls", most: MAX_TOOLS });
  }
  const filter = (row) =>
    both(q, term("server", row.server), row.tool ? term("tool", row.tool) : term("method", row.method));
  const key = (row) => JSON.stringify([row.server, row.method, row.tool]);
  return table({
    label: "Tools",
    columns: COLUMNS,
    key,
    link: (row) => href("calls", { q: filter(row) }),
    order: "-calls",
    most: MAX_TOOLS,
  });
}

function hangingCalls(q) {
  const [rows, none] = [callTable("Waiting for an answer"), h("footer", "None right now.")];
  const all = h("a", { href: href("calls", { q: both(withoutSince(q), HANGING) }) }, "Show all");
  const [title, shown] = [h("h2.grow", `Waiting for more than ${duration(vocabulary.slow_ms)}`), h("span.dim")];
  const element = panel([title, shown, all], rows.element, none);
  element.hidden = true;

  function update(calls, total) {
    fill(shown, total > calls.length && `The longest ${calls.length} of ${count(total)}`);
    // Once shown it keeps its room, or the table below would jump about under the pointer.
    element.style.minHeight = `${element.offsetHeight}px`;
    element.hidden &&= !calls.length;
    [rows.element.hidden, none.hidden] = [!calls.length, calls.length > 0];
    rows.update(calls);
  }

  return { element, update };
}

const remarks = ({ exact, items }) => [
  items.length > MAX_TOOLS && `The first ${MAX_TOOLS} of ${plural(items.length, "row")}. `,
  !exact && "Percentiles are within 4.5%.",
];

export function overviewView(view) {
  const { q, signal } = view;
  const by = view.params.by ?? "";
  const hanging = both(withoutSince(q), HANGING);
  const [totals, remark, nothing] = [h("div.tiles"), h("span.dim"), h("section.panel", h("footer", "Loading…"))];
  const [graphs, tools, waiting] = [charts(q), toolTable(q, by), hangingCalls(q)];
  const content = h(
    "div.stack",
    { hidden: true },
    totals,
    h(
      "div.charts",
      graphs.map((graph) => graph.element),
    ),
    waiting.element,
    panel(
      [h("h2.grow", by ? "Groups" : "Tools and methods"), remark, groupingChoice(q, by), csvButton(q, by)],
      tools.element,
    ),
  );
  toolbar(view, shortcuts(view, ["since", "until"], PERIODS), exportButton(q));
  view.root.append(content, nothing);

  async function load() {
    const [stats, timeline, stuck, allPending, report] = await Promise.all([
      get("stats", { q }, signal),
      get("timeline", { q }, signal),
      get("calls", { q: hanging, limit: MAX_HANGING, order: "oldest" }, signal),
      withoutSince(q) === both(q) ? null : countCalls(both(withoutSince(q), "status:pending"), signal),
      by && get("stats", { q, by }, signal),
    ]);
    const pending = allPending ?? stats.total.pending;
    const hangingCount = stuck.next_cursor ? await countCalls(hanging, signal) : stuck.items.length;
    const isEmpty = !stats.total.calls && !pending;
    [content.hidden, nothing.hidden] = [isEmpty, !isEmpty];
    redraw(nothing, "empty", () => (q ? nothingMatches("calls") : nothingRecorded()));
    redraw(totals, [stats, pending], () => tiles(stats, pending, q));
    redraw(remark, remarks(report || stats), (text) => text);
    for (const graph of graphs) graph.update(timeline);
    waiting.update(stuck.items, hangingCount);
    tools.update((report || stats).items);
  }

  return live(view, load, { every: 1500 });
}
