// One call, with every frame of it.

import { href } from "../address.js";
import { get, may } from "../api.js";
import { button, folded, h, keyedChildren, redraw } from "../dom.js";
import { bytes, clip, count, duration, instant, stamp, zoneName } from "../format.js";
import { live } from "../live.js";
import { callLink, callName, elapsed, facts, filterLink, heading, sessionLink, status } from "../parts/cells.js";
import { frameBody, frameSummary, PREVIEW } from "../parts/frame.js";
import { note } from "../parts/notices.js";
import { replayButton } from "../parts/replay.js";
import { longText } from "../parts/text.js";
import { term, tone } from "../vocabulary.js";
import { intent } from "./trails.js";

const CHUNK_SIZE = 100;
const LAST = 10;
const FEW = 12;
const CARRY_DATA = ["tools/call", "resources/read", "prompts/get"];

const onlyNewest = (things, all) =>
  note("neutral", h("span", `Only the newest ${CHUNK_SIZE} ${things} are shown.`), h("a", { href: all }, "Show all"));

function summary(view, call) {
  const inSession = h("a.button", { href: href(`sessions/${call.session_id}`, { call: call.id }) }, "Show in session");
  return [
    heading(
      view,
      [h("h1", callName(call)), status(call)],
      inSession,
      may.seePayloads() &&
        CARRY_DATA.includes(call.method) &&
        h("a.button", { href: href(`flows/${call.id}`) }, "Follow the data"),
      call.direction === "c2s" && replayButton(call.id),
    ),
    call.error && note(tone(call.status) === "bad" ? "bad" : "neutral", longText(call.error)),
    facts({
      Started: `${stamp(instant(call.started_at))} ${zoneName(instant(call.started_at))}`,
      Duration: elapsed(call),
      "First byte": call.first_byte_ms !== null && duration(call.first_byte_ms),
      Server: filterLink("server", call.server),
      Caller: filterLink("caller", call.caller),
      Session: sessionLink(call.session_id, { call: call.id }),
      Method: filterLink("method", call.method),
      Subject: call.subject && clip(call.subject, 500),
      "JSON-RPC id": call.rpc_id !== "null" && clip(call.rpc_id, 200),
      HTTP: call.http_status,
      Sent: bytes(call.request_bytes),
      Received: bytes(call.response_bytes),
      "Est. tokens": call.response_bytes > 0 && `${count(call.response_tokens_estimate)} received`,
      "Asked by the server in": callLink(call.parent_id, `call ${call.parent_id}`),
      "Asked of the client":
        call.questions.length > 0 &&
        h(
          "span.links",
          call.questions.map((each) => h("span", callLink(each.id, callName(each)), " ", status(each))),
        ),
      Trail: call.trail && h("a", { href: href(`trails/${call.trail.id}`) }, intent(call.trail)),
      Rule: call.rule,
      Trace: filterLink("trace", call.trace_id),
    }),
    call.moreStderr && onlyNewest("lines of stderr", href("frames", { q: call.moreStderr })),
    call.moreQuestions && onlyNewest("requests from the server", href("calls", { q: call.moreQuestions })),
  ];
}

/** Loads related traffic that is not part of the call: stderr, requests from the server, and the trail. */
async function relatedTraffic(call, signal) {
  const end =
    call.duration_ms === null ? "" : `until:${new Date(instant(call.started_at) + call.duration_ms + 1).toISOString()}`;
  const during = `session:${call.session_id} since:${call.started_at} ${end}`;
  const [stderr, asked, trails] = await Promise.all([
    call.frames[0]?.head
      ? { items: [] }
      : get("frames", { q: `${during} kind:stderr`, limit: CHUNK_SIZE, preview: PREVIEW, order: "newest" }, signal),
    get("calls", { q: `${during} dir:s2c`, limit: CHUNK_SIZE }, signal),
    call.trace_id && may.seePayloads() && get("trails", { q: term("trace", call.trace_id), limit: 1 }, signal),
  ]);
  const frames = new Map([...stderr.items, ...call.frames].map((frame) => [frame.id, frame]));
  return {
    frames: [...frames.values()].sort((a, b) => a.id - b.id),
    trail: trails?.items[0],
    moreStderr: stderr.next_cursor && `${during} kind:stderr`,
    moreQuestions: asked.next_cursor && `${during} dir:s2c`,
    questions: asked.items.filter((each) => each.parent_id === call.id).reverse(),
  };
}

export function callView(view) {
  let [call, shownCount] = [null, CHUNK_SIZE];
  const [top, list] = [h("div.stack"), h("div.stack.tight")];

  function entry(frame) {
    if (frame.skipped)
      return button(
        `Show more of the ${count(frame.skipped)} frames in between`,
        () => ((shownCount += 5 * CHUNK_SIZE), draw()),
      );
    const chosen = String(frame.id) === view.params.frame;
    const isMessage = ["req", "resp", "invalid"].includes(frame.kind);
    const atEdge = frame.id === call.frames[0].id || frame.id === call.frames.at(-1).id;
    const line = frameSummary(frame, `+${duration(instant(frame.at) - instant(call.started_at))}`);
    const open = chosen || (isMessage && (atEdge || call.frames.length <= FEW));
    return folded(`panel.entry.${frame.kind}.${chosen ? "chosen" : ""}`, line, () => frameBody(frame, false, view.params.find), open);
  }

  const drawFrames = keyedChildren(list, (frame) => frame.id, entry);

  function draw() {
    // A frame repeats its call's status. Leaving that out keeps what the user unfolded when the call ends.
    const frames = call.frames.map(({ status, duration_ms, ...frame }) => frame);
    const skipped = frames.length - shownCount - LAST;
    redraw(top, { ...call, frames: null }, () => summary(view, call));
    drawFrames(skipped > 0 ? frames.toSpliced(shownCount, skipped, { id: 0, skipped }) : frames);
  }

  async function load() {
    const first = !call;
    const found = await get(`calls/${view.id}`, { preview: PREVIEW }, view.signal);
    call = { ...found, ...(await relatedTraffic(found, view.signal)) };
    draw();
    if (first) list.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  }

  view.root.append(top, list);
  return live(view, load, { every: 1000 });
}
