// The keyboard. A control takes a key by naming it in `aria-keyshortcuts`.

import { h } from "./dom.js";
import { dialog } from "./parts/dialog.js";

const HELP = [
  ["1 … 9", "Go to a view"],
  ["/", "Filter"],
  ["j k", "Next and previous row"],
  ["g G", "First and last row"],
  ["Enter", "Open the row, or fold it"],
  ["Esc", "Leave the rows, or go back"],
  ["p", "Pause or resume a live list"],
  ["e", "Export"],
  ["r", "Replay"],
  ["y", "Copy the link to this view"],
  ["z", "Zoom a waterfall to the row, or back out"],
  ["← →", "Step through a chart"],
  ["?", "This help"],
];

export function showKeys() {
  const rows = HELP.map(([keys, help]) => [
    h(
      "dt",
      keys.split(" ").map((key) => (key === "…" ? key : h("kbd", key))),
    ),
    h("dd", help),
  ]);
  dialog("Keys", h("dl.pairs.keys", rows));
}

function move(place) {
  const rows = [...document.querySelectorAll("main .row-link, main .entry > summary")].filter((row) =>
    row.checkVisibility(),
  );
  const row = rows[Math.max(0, Math.min(rows.length - 1, place(rows.indexOf(document.activeElement))))];
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "nearest" });
}

function leave() {
  const back = document.querySelector("main .back");
  if (back) back.click();
  else document.querySelector("main").focus({ preventScroll: true });
}

const ACTIONS = {
  j: () => move((at) => at + 1),
  k: () => move((at) => at - 1),
  g: () => move(() => 0),
  G: () => move(() => Infinity),
  Escape: leave,
};

export function onKey(event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea, select") || document.querySelector("dialog[open]")) return;
  const control = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!control && !Object.hasOwn(ACTIONS, event.key)) return;
  event.preventDefault();
  if (!control) ACTIONS[event.key]();
  else if (control.matches("input")) control.focus();
  else control.click();
}
