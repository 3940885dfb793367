// Tools that changed since their baseline, risks, and protocol violations.

import { go, href } from "../address.js";
import { get, may, request } from "../api.js";
import { button, fill, folded, h, keyedChildren } from "../dom.js";
import { clip, count, plural } from "../format.js";
import { badge, callLink, facts, filterLink, sessionLink, time } from "../parts/cells.js";
import { dialog } from "../parts/dialog.js";
import { diff } from "../parts/diff.js";
import { segments } from "../parts/filter.js";
import { listing } from "../parts/listing.js";
import { empty, toast } from "../parts/notices.js";
import { longText } from "../parts/text.js";

const capitalised = (word) => word[0].toUpperCase() + word.slice(1);

/** Accepting covers all that has changed on the server, so all of it is shown first. */
function accept(server) {
  const path = `baselines/${encodeURIComponent(server)}`;
  const box = dialog(`Accept the tools of ${server}?`);
  box.attempt(async () => {
    const { changes, superseded, digest } = await get(path, {}, box.signal);
    const intro = changes.length
      ? `Its latest tools become its baseline, with ${plural(changes.length, "change")}.`
      : "Its tools match its baseline again.";
    fill(
      box.body,
      h("p", intro),
      changes.map((change) => [h("h3", clip(change.message, 500)), diff(change.diff)]),
      superseded.length > 0 && [
        h("p", `Dismissed, and kept out of the baseline: ${plural(superseded.length, "change")} since undone or replaced.`),
        superseded.map((change) => [h("h3", `Earlier: ${clip(change.message, 500)}`), diff(change.diff)]),
      ],
    );
    box.offer(["Accept", "Accepting…"], "primary", async () => {
      await request(`${path}/accept`, { method: "POST", params: { digest } });
      toast(`Accepted the tools of ${server}`);
      go(location.hash);
    });
  });
}

function dismiss(finding) {
  const reason = h("input", { required: true, maxlength: 1000 });
  const box = dialog(
    "Dismiss this risk?",
    h("p", clip(finding.message, 500)),
    h("p", "Your name and reason are recorded. The finding comes back if its text changes."),
    h("label", "Reason ", reason),
  );
  box.offer(["Dismiss", "Dismissing…"], "primary", async () => {
    await request(`findings/${finding.id}/dismiss`, { method: "POST", params: { reason: reason.value } });
    toast("Dismissed");
    go(location.hash);
  });
}

function entry(finding) {
  const isOpenDrift = finding.kind === "drift" && !finding.accepted && !finding.dismissed;
  const isOpenRisk = finding.kind === "risk" && !finding.dismissed;
  const summary = [
    finding.rule === "similar-tool-name" ? badge("note") : badge(finding.kind, ["drift", "lint"].includes(finding.kind) ? "warn" : "bad"),
    h("b.grow", clip(finding.message, 500)),
    finding.accepted && badge("accepted", "good"),
    finding.dismissed && badge("dismissed", "warn"),
    h("span.dim.wide", finding.server),
    h("span.dim.when.wide", time(finding.at)),
  ];
  const body = () =>
    h(
      "div.stack",
      h(finding.message.length > 90 ? "p" : "p.narrow", longText(finding.message)),
      h(
        "div.heading",
        facts({
          Rule: h("code", finding.rule),
          "At fault": finding.side,
          Server: filterLink("server", finding.server),
          Tool: filterLink("tool", finding.tool),
          Seen: finding.count === 1 ? "once" : `${count(finding.count)} times`,
          First: time(finding.first_at),
          Session: finding.frame_id ? sessionLink(finding.session_id, { call: finding.call_id }) : "removed",
          Call: callLink(finding.call_id),
          Frame: finding.frame_id && h("a", { href: href(`frames/${finding.frame_id}`) }, finding.frame_id),
        }),
        isOpenRisk &&
          may.accept() &&
          h(
            "div.actions",
            button("Dismiss", () => dismiss(finding)),
          ),
        isOpenDrift &&
          may.accept() &&
          h(
            "div.actions",
            button("Accept changes", () => accept(finding.server)),
          ),
      ),
      finding.diff.length > 0 && diff(finding.diff),
    );
  return folded("panel.entry", summary, body, isOpenDrift);
}

export function findingsView(view) {
  const {
    q,
    params: { kind = "", accepted = "" },
  } = view;
  const element = h("div.stack.tight");
  const link = (changed) => href("findings", { q, kind, accepted, ...changed });
  const kindLinks = (kinds) =>
    segments(["", ...kinds].map((each) => [capitalised(each || "all"), link({ kind: each }), each === kind]));
  const kinds = h("div", kindLinks([]));
  get("findings/rules").then(
    ({ items }) => fill(kinds, kindLinks(new Set(items.map((rule) => rule.kind)))),
    () => {}, // The list below reports a failing API.
  );
  const controls = [
    kinds,
    segments(
      Object.entries({ Open: "", "Accepted too": "true" }).map(([label, value]) => [
        label,
        link({ accepted: value }),
        value === accepted,
      ]),
    ),
  ];
  const nothing = () =>
    empty(
      "No findings",
      "A finding appears here when a server's tools change from its baseline or look risky, or when a client or server breaks the protocol.",
    );
  const rows = { element, update: keyedChildren(element, (finding) => finding.id, entry) };
  return listing(view, { noun: "finding", rows, controls, params: { kind, accepted }, nothing, frame: "div.cards" });
}
