// The page's header, and routing from addresses to views.

import { here, href, remember, takeToken } from "./address.js";
import { hasToken, loadMe, may, me, onAuthChange, signedIn, signIn, signOut } from "./api.js";
import { button, fill, h, redraw } from "./dom.js";
import { onKey, showKeys } from "./keys.js";
import { health, pollRecorder, watch } from "./live.js";
import { badge, tickTimers } from "./parts/cells.js";
import { copy } from "./parts/copy.js";
import { empty, failure } from "./parts/notices.js";
import { drawHealth } from "./parts/status.js";
import { chooseNext, preference } from "./preferences.js";
import { hideSecrets } from "./secrets.js";
import { accessView } from "./views/access.js";
import { approvalsView } from "./views/approvals.js";
import { callView } from "./views/call.js";
import { callsView } from "./views/calls.js";
import { findingsView } from "./views/findings.js";
import { flowView } from "./views/flow.js";
import { framesView, frameView } from "./views/frames.js";
import { overviewView } from "./views/overview.js";
import { secretsView } from "./views/secrets.js";
import { sessionView } from "./views/session.js";
import { sessionsView } from "./views/sessions.js";
import { signInView } from "./views/signin.js";
import { trailView } from "./views/trail.js";
import { trailsView } from "./views/trails.js";
import { loadVocabulary, vocabulary } from "./vocabulary.js";

const VIEWS = new Map([
  ["overview", { title: "Overview", list: overviewView }],
  ["calls", { title: "Calls", list: callsView, noun: "Call", one: callView }],
  ["sessions", { title: "Sessions", list: sessionsView, noun: "Session", one: sessionView }],
  ["frames", { title: "Frames", list: framesView, noun: "Frame", one: frameView }],
  ["findings", { title: "Findings", list: findingsView, offered: may.seePayloads }],
  ["trails", { title: "Trails", list: trailsView, noun: "Trail", one: trailView, offered: may.seePayloads }],
  ["secrets", { title: "Secrets", list: secretsView, offered: may.seePayloads }],
  ["approvals", { title: "Approvals", list: approvalsView, offered: may.approve }],
  ["access", { title: "Access", list: accessView, offered: may.seeAccessLog }],
]);

/** Views of one thing, which have no list and no place in the header. */
const DETAILS = new Map([["flows", { title: "Data flow", noun: "Data flow of call", one: flowView }]]);

const [main, nav, tools] = ["main", "nav", "#tools"].map((name) => document.querySelector(name));
let navigation = new AbortController();

const limits = ({ scope, payloads }) => `Sees ${scope ?? "the whole record"}${payloads ? "" : ", without payloads"}`;

function drawHeader() {
  const { name, q } = here();
  const link = ([path, { title }], index) =>
    h(
      "a",
      { href: href(path, { q }), "aria-current": path === name && "page", "aria-keyshortcuts": index + 1 },
      title,
      path === "approvals" && health.approvals > 0 && [" ", badge(health.approvals, "warn")],
    );
  function change(key, after) {
    chooseNext(key);
    after();
  }
  const choice = (key, label, after) =>
    button([h("span.dim", `${label} `), preference(key)], () => change(key, after), { title: "Change" });
  document.documentElement.dataset.theme = preference("theme");
  const views = [...VIEWS].filter(([, { offered }]) => !offered || offered());
  redraw(nav, [name, q, signedIn(), me, health.approvals], () => signedIn() && views.map(link));
  redraw(tools, [preference("theme"), preference("zone"), signedIn(), me], () => [
    signedIn() && button("Copy link", () => copy(location.href), { "aria-keyshortcuts": "y", class: "wide" }),
    signedIn() && choice("zone", "Time", show),
    choice("theme", "Theme", drawHeader),
    signedIn() && button("Keys", showKeys, { "aria-keyshortcuts": "?", class: "wide" }),
    me && h("span.dim.reader", { title: limits(me) }, me.identity === "admin_token" ? "admin" : `${me.name} · ${me.role}`),
    hasToken() && button("Sign out", signOut),
  ]);
}

/** Creates what a view needs: its address, its root element and its error handler. */
function createView(signal, returnedFrom) {
  const [root, errorBox] = [h("div.view"), h("div.error-box")];
  const failed = (error) => {
    if (signal.aborted) return;
    if (root.ariaBusy === "true")
      [...root.querySelectorAll(".row-link")].find((link) => link.href === returnedFrom)?.focus();
    root.ariaBusy = "false";
    root.classList.toggle("refused", [400, 403, 404].includes(error?.status));
    redraw(errorBox, error?.message ?? "", () => error && failure(error, show));
    if (error?.status === 400) root.querySelector(".filter input")?.focus();
  };
  root.ariaBusy = "true";
  root.append(errorBox);
  fill(main, root);
  return { ...here(), isReturn: typeof returnedFrom === "string", root, errorBox, signal, failed };
}

/** Shows the current address. After going back from `returnedFrom`, the row that links there gets the focus. */
async function show(returnedFrom) {
  navigation.abort();
  const { signal } = (navigation = new AbortController());
  const token = takeToken();
  const refusal = token === null ? null : await signIn(token).catch((error) => error);
  if (signal.aborted) return;
  drawHeader();
  const view = createView(signal, returnedFrom);
  const { title = "Not found", noun, list, one } = VIEWS.get(view.name) ?? DETAILS.get(view.name) ?? {};
  try {
    const notAReader = await loadMe(signal);
    if (signal.aborted) return;
    drawHeader();
    document.title = `${!signedIn() ? "Sign in" : view.id && one ? `${noun} ${view.id}` : title} · mcp-audit`;
    if (!signedIn()) return signInView(view, refusal ?? notAReader, show);
    if (!vocabulary.keys.length) await Promise.all([loadVocabulary(), pollRecorder().then(drawHealth)]);
    const q = await hideSecrets(view.q, signal);
    if (signal.aborted) return;
    if (q !== view.q) {
      remember({ q });
      return show(returnedFrom);
    }
    const draw = view.id && one ? one : list;
    if (draw) return await draw(view);
    view.root.append(empty("There is no such view", h("a", { href: href("") }, "Go to the overview")));
    view.failed(null);
  } catch (error) {
    view.failed(error);
  }
}

function onNavigate(event) {
  const returnedFrom = history.state && event?.oldURL;
  if (!history.state) history.replaceState({ isFirst: !event }, "");
  for (const open of document.querySelectorAll("dialog")) open.close();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  show(returnedFrom);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", onNavigate);
addEventListener("keydown", onKey);
onAuthChange(onNavigate);
setInterval(tickTimers, 100);
watch(() => {
  drawHealth();
  drawHeader();
});
onNavigate();
