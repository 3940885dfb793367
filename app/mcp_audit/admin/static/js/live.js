// Keeps views current. A view asks again for what it shows, so its cost does not grow with the traffic,
// and no tab holds one of the six connections that a browser allows.

import { get, signedIn } from "./api.js";

const BEAT = 500;
const HEAVY = 1500;
const AGEING = 5000;

/** What `load` gives if it did not show what it read. */
export const AGAIN = Symbol("again");

let [newest, skew] = [null, 0];

/** The recorder's time, which running timers must use: this machine's clock may be wrong. */
export const now = () => Date.now() + skew;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function takePulse() {
  const asked = Date.now();
  const pulse = await get("pulse");
  if (newest === null || Date.now() - asked < BEAT) skew = Date.parse(pulse.now) - Date.now();
  newest = pulse.last_frame_id;
}

/** For ever. `report` gets the error while the recorder cannot be read, and null while it can. */
export async function watch(report) {
  for (;;) {
    await sleep(BEAT);
    if (!signedIn()) report(null);
    else if (!document.hidden) await takePulse().then(() => report(null), report);
  }
}

/**
 * Runs `load` now, and again whenever the record has grown or `since:` and `duration:` terms may have aged.
 * `failed` gets each attempt's error, or null. A slow query is repeated less often.
 */
export async function live({ signal, failed }, load, { held = () => false, every = BEAT } = {}) {
  for (let seen, loadedAt; !signal.aborted; await sleep(BEAT / 4)) {
    if (loadedAt && (document.hidden || held() || (seen === newest && performance.now() - loadedAt < AGEING))) continue;
    [seen, loadedAt] = [newest, performance.now()];
    try {
      if ((await load()) === AGAIN) seen = null;
      failed(null);
    } catch (error) {
      failed(error);
      if (error.status === 400 || error.status === 404) return;
    }
    const took = performance.now() - loadedAt;
    await sleep(took < HEAVY ? every : 3 * took);
  }
}
