// A list of the newest items, kept current, with older ones on request.

import { get } from "../api.js";
import { button, fill, h, redraw } from "../dom.js";
import { plural } from "../format.js";
import { AGAIN, live } from "../live.js";
import { toolbar } from "./filter.js";
import { nothingMatches, nothingRecorded } from "./notices.js";

const PAGE = 100;
const AIMING = 1500;

/** `rows` is `{element, update(items)}`. The API's list has the view's name, and is asked with `params` too. */
export function listing(
  view,
  { noun, rows, controls = [], params = {}, nothing = nothingRecorded, frame = "section.panel" },
) {
  let [items, cursor, paused, pointedAt, loaded] = [[], null, false, -Infinity, false];
  const page = (cursor) => get(view.name, { q: view.q, limit: PAGE, cursor, ...params }, view.signal);
  const toggle = button("", () => (paused || isReading() ? resume() : pause(true)), {
    "aria-keyshortcuts": "p",
    class: "live",
  });
  const foot = h("div");

  // Rows that move cannot be read or clicked, so the list stands still while the user is at it.
  const isReading = () => scrollY > 0 || rows.element.contains(document.activeElement);
  const isHeld = () => paused || isReading() || performance.now() - pointedAt < AIMING;

  function pause(on) {
    paused = on;
    const state = paused || isReading() ? "Paused" : "Live";
    toggle.dataset.state = state;
    rows.element.classList.toggle("paused", state === "Paused");
    redraw(toggle, state, () => state);
  }

  function resume() {
    if (rows.element.contains(document.activeElement)) document.activeElement.blur();
    scrollTo(0, 0);
    pause(false);
  }

  function show(found, next) {
    [items, cursor, loaded] = [found, next, true];
    rows.update(items);
    rows.element.hidden = !items.length;
    redraw(foot, [items.length, Boolean(cursor)], () => {
      if (!items.length) return view.q ? nothingMatches(`${noun}s`) : nothing();
      return h(
        "footer",
        `${cursor ? "The newest " : ""}${plural(items.length, noun)}`,
        cursor && button("Show older", older),
      );
    });
  }

  async function older() {
    pause(true);
    const asked = cursor;
    const found = await page(asked).catch(view.failed);
    if (found && cursor === asked) show([...items, ...found.items], found.next_cursor);
  }

  async function newest() {
    const found = await page();
    if (!loaded || !isHeld()) show(found.items, found.next_cursor);
    else return AGAIN;
  }

  rows.element.hidden = true;
  rows.element.addEventListener(
    "pointermove",
    (event) => (event.movementX || event.movementY) && (pointedAt = performance.now()),
  );
  for (const name of ["scroll", "focusin", "focusout"])
    addEventListener(name, () => pause(paused), { signal: view.signal });
  pause(false);
  fill(foot, h("footer", view.q ? "Searching…" : "Loading…"));
  toolbar(view, controls, toggle);
  view.root.append(h(frame, rows.element, foot));
  return live(view, newest, { held: isHeld });
}
