// Calls as bars on a time axis, with what happened during them as marks.

import { href } from "../address.js";
import { button, fill, h, keyedChildren } from "../dom.js";
import { clip, clock, count, duration, instant } from "../format.js";
import { now } from "../live.js";
import { isSubscription, tone } from "../vocabulary.js";
import { callName, elapsed, resourceUri, status } from "./cells.js";
import { direction, gist } from "./frame.js";
import { timescale } from "./timescale.js";

const MARKS = {
  progress: "Progress",
  input: "Input round",
  stderr: "stderr",
  cancel: "Cancelled",
  other: "Notification",
};
const MAX_MARKS = 60;
const MAX_STANDALONE = 300;
const TICKS = 5;

function markOf(frame, rounds = [], call = null) {
  if (frame.kind === "stderr" || frame.kind === "invalid") return "stderr";
  if (frame.method === "notifications/progress") return "progress";
  if (frame.method === "notifications/cancelled" || (frame.method === "call/end" && frame.status === "cancelled"))
    return "cancel";
  if (frame.method === "session/start") return null;
  if (frame.kind === "notif" || frame.kind === "event") return "other";
  if (call?.waiting === "input" && frame.kind === "resp") return "input";
  // A repeated request starts a new input round, and the response before it is the one that asked for input.
  const between = frame.id > rounds[0]?.id && frame.id <= rounds.at(-1).id;
  return between && frame.method === call.method ? "input" : null;
}

function marksOf(frames, call) {
  const rounds = frames.filter((frame) => frame.kind === "req" && frame.method === call?.method);
  const marks = frames.map((frame) => ({ frame, style: markOf(frame, rounds, call) })).filter(({ style }) => style);
  const every = Math.ceil(marks.length / MAX_MARKS);
  return marks
    .filter(({ style }, index) => index % every === 0 || style === "cancel" || style === "input")
    .map(({ frame, style }) => ({ style, at: instant(frame.at), title: `${MARKS[style]}: ${gist(frame)}` }));
}

const isStandalone = (frame) => frame.kind === "stderr" || (!frame.call_id && markOf(frame));

function rowsOf(calls, frames) {
  const byCall = Map.groupBy(frames, (frame) => frame.call_id);
  const ofCall = (call) => ({
    key: call.id,
    call,
    start: instant(call.started_at),
    marks: marksOf(byCall.get(call.id) ?? [], call),
  });
  const ofFrame = (frame) => ({ key: `f${frame.id}`, frame, start: instant(frame.at), marks: marksOf([frame]) });
  const standalone = frames.filter(isStandalone).slice(-MAX_STANDALONE);
  return [...calls.map(ofCall), ...standalone.map(ofFrame)].sort((a, b) => a.start - b.start);
}

const endOf = ({ call, start }) =>
  call?.status === "pending" ? Math.max(start, now()) : start + (call?.duration_ms ?? 0);

/** An element that `layout` puts on the axis. Without an end it is a point. */
const timed = (name, start, end, attributes = {}) => h(name, { "data-start": start, "data-end": end, ...attributes });

function drawRow(row, chosen) {
  const { call, frame, start, marks } = row;
  const inputs = marks.filter(({ style }) => style === "input");
  const track = h(
    "div.track",
    call &&
      timed(
        `div.bar.${isSubscription(call) ? "neutral" : tone(call.status)}`,
        start,
        call.status === "pending" ? "now" : endOf(row),
      ),
    inputs.map(
      ({ at }, index) => index % 2 === 0 && inputs[index + 1] && timed("div.bar.waits", at, inputs[index + 1].at),
    ),
    marks.map(({ style, at, title }) =>
      timed(`span.mark.${style}`, at, null, { title, role: "img", "aria-label": title }),
    ),
  );
  const label = call
    ? [
        call.direction === "s2c" && direction(call),
        callName(call),
        resourceUri(call) && h("span.dim", ` ${clip(call.subject, 200)}`),
      ]
    : frame.method
      ? clip(frame.method, 200)
      : gist(frame);
  const style = [
    call ? call.parent_id && "child" : `standalone.${frame.kind}`,
    call && String(call.id) === chosen && "chosen",
  ];
  return h(
    `li.${style.filter(Boolean).join(".")}`,
    h(
      "a.row-link",
      { href: href(call ? `calls/${call.id}` : `frames/${frame.id}`), title: call ? call.error : gist(frame) },
      label,
    ),
    h("span.wide", call ? status(call) : !frame.method && h("span.dim", frame.kind)),
    h("span.number", call && elapsed(call)),
    track,
  );
}

/** Calls `zoomTo` with the shares of `ruler`'s width between which the user dragged. */
function onDrag(ruler, zoomTo) {
  const [band, share] = [
    h("div.band", { hidden: true }),
    (event) => (event.clientX - ruler.getBoundingClientRect().left) / ruler.clientWidth,
  ];
  let from = null;
  const range = (event) => [from, Math.max(0, Math.min(1, share(event)))].sort((a, b) => a - b);
  ruler.append(band);
  ruler.addEventListener("pointerdown", (event) => ((from = share(event)), ruler.setPointerCapture(event.pointerId)));
  ruler.addEventListener("pointermove", (event) => {
    const [left, right] = range(event);
    band.hidden = from === null;
    Object.assign(band.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
  });
  ruler.addEventListener("pointerup", (event) => {
    const [left, right] = range(event);
    if (from !== null && right - left > 0.01) zoomTo(left, right);
    [from, band.hidden] = [null, true];
  });
}

/** `chosen` is the id of a call to point out. */
export function waterfall(chosen) {
  let [rows, zoom, timeAt] = [[], null, null];
  const [list, ticks, folds] = [h("ol"), h("div.ticks"), h("div.folds")];
  const ruler = h("div.ruler", { title: "Drag to zoom in" }, ticks);
  const draw = keyedChildren(
    list,
    (row) => row.key,
    (row) => drawRow(row, chosen),
  );
  const zoomButton = button("Zoom out", toggleZoom, { "aria-keyshortcuts": "z", class: "small", hidden: true });

  function toggleZoom() {
    const row = rows[[...list.children].findIndex((item) => item.contains(document.activeElement))];
    zoom = zoom || !row ? null : [row.start, Math.max(endOf(row), row.start + 1)];
    layout();
  }

  function layout() {
    if (!rows.length) return;
    // An open subscription would leave no idle stretch to fold, and is no work.
    const spans = rows.map((row) => [row.start, row.call && isSubscription(row.call) ? row.start : endOf(row)]);
    const scale = timescale([...spans, ...rows.flatMap((row) => row.marks.map(({ at }) => [at, at]))]);
    const [left, right] = zoom ? zoom.map(scale.place) : [0, 1];
    const width = Math.max(right - left, 1e-9);
    const x = (at) => (100 * (scale.place(at === "now" ? now() : Number(at)) - left)) / width;
    timeAt = (share) => scale.timeAt(left + share * width);
    fill(
      folds,
      scale.folds.map(({ start, end }) =>
        timed("div.fold", start, end, { title: `Idle for ${duration(end - start)}` }),
      ),
    );
    for (const { dataset, style } of element.querySelectorAll("[data-start]")) {
      const [from, to] = [dataset.start, dataset.end].map((at) => at && Math.max(-10, Math.min(110, x(at))));
      Object.assign(style, { left: `${from}%`, width: dataset.end ? `${to - from}%` : "" });
    }
    const first = timeAt(0);
    const tick = (_, index) => h("span", index ? `+${duration(timeAt(index / (TICKS - 1)) - first)}` : clock(first));
    fill(ticks, Array.from({ length: TICKS }, tick));
    zoomButton.hidden = !zoom;
  }

  onDrag(ruler, (left, right) => ((zoom = [timeAt(left), timeAt(right)]), layout()));
  const leftOut = h("span.slow");
  const legend = h(
    "div.legend",
    Object.entries(MARKS).map(([style, label]) => h("span", h(`span.mark.${style}`), label)),
    h("span", h("span.fold"), "Idle, folded"),
    leftOut,
  );
  const element = h(
    "div.waterfall",
    h("div.axis", h("span", zoomButton), h("span.wide"), h("span"), ruler),
    h("div.lanes", folds, list),
    legend,
  );

  function update(calls, frames) {
    const more = frames.filter(isStandalone).length - MAX_STANDALONE;
    fill(leftOut, more > 0 && `Earlier stderr and notifications not shown: ${count(more)}`);
    draw((rows = rowsOf(calls, frames)));
    layout();
  }

  const advance = () => rows.some(({ call }) => call?.status === "pending" && !isSubscription(call)) && layout();
  return { element, update, advance };
}
