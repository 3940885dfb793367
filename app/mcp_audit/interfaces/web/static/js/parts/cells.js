// Small pieces that many views share.

import { href } from "../address.js";
import { h } from "../dom.js";
import { clip, clock, duration, instant } from "../format.js";
import { now } from "../live.js";
import { isSubscription, term, tone, vocabulary } from "../vocabulary.js";

const WAITING = { input: "awaits input", task: "task running", resume: "interrupted", subscription: "listening" };

export const badge = (label, colour = "neutral", title = null) => h(`span.badge.${colour}`, { title }, label);

export function status(call) {
  const waiting = call.status === "pending" && WAITING[call.waiting];
  return badge(waiting || call.status, waiting && isSubscription(call) ? "neutral" : tone(call.status));
}

export function time(at) {
  const text = clock(instant(at));
  return h(text.includes(" ") ? "time.dated" : "time", { datetime: at, title: at }, text);
}

const isPrompt = (call) => call.method === "prompts/get" && call.subject;
export const callName = (call) => clip(call.tool ?? (isPrompt(call) ? `${call.method} ${call.subject}` : call.method), 200);
export const resourceUri = (call) => (isPrompt(call) ? null : call.subject);

export const sessionLink = (id, params) => id && h("a", { href: href(`sessions/${id}`, params) }, id);

export const callLink = (id, label = id) => id && h("a", { href: href(`calls/${id}`) }, label);

/** A link to all calls with this value. */
export const filterLink = (key, value) =>
  value && h("a.quiet", { href: href("calls", { q: term(key, value) }) }, clip(value, 200));

function tick(timer) {
  const ms = Math.max(0, now() - timer.dataset.since);
  timer.textContent = ms < 59950 ? `${(ms / 1000).toFixed(1)} s` : duration(ms);
  timer.classList.toggle("slow", ms >= timer.dataset.slow);
  return timer;
}

/** Timers in a paused or stale view do not advance, because their calls may have ended. */
export const tickTimers = () => document.querySelectorAll("[data-since]:not(.paused *, .stale *)").forEach(tick);

/** How long a call took or, while it is pending, a running timer. */
export function elapsed(call) {
  const slow = isSubscription(call) ? Infinity : vocabulary.slow_ms;
  if (call.status === "pending") return tick(h("span", { "data-since": instant(call.started_at), "data-slow": slow }));
  return h(call.duration_ms >= slow ? "span.slow" : "span", duration(call.duration_ms));
}

/** Names with their values. Those without a value are left out. */
export const facts = (pairs, style = "facts") =>
  h(
    `dl.${style}`,
    Object.entries(pairs).map(
      ([name, value]) => value != null && value !== "" && value !== false && h("div", h("dt", name), h("dd", value)),
    ),
  );

export const panel = (title, ...body) =>
  h("section.panel", title && h("header", typeof title === "string" ? h("h2", title) : title), body);

/** The heading of a detail view. Its arrow returns to the filtered list, if the user came from one. */
export function heading(view, title, ...actions) {
  function onclick(event) {
    if (history.state.isFirst) return;
    event.preventDefault();
    history.back();
  }
  const back = h("a.back", { href: href(view.name), onclick, "aria-label": "Back", title: "Back (Esc)" }, "←");
  return h("div.heading", back, title, h("div.actions", actions));
}

/** The text that a search found in a call or frame, if any. */
export const matchedText = ({ match }) =>
  match && h("span.dim.match", h("span", match.before), h("mark", match.text), h("span", match.after));
