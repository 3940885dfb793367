// Sends a call or a session again, once the user has seen what goes where, and shows what differs.

import { ask, get, may } from "../api.js";
import { button, fill, folded, h } from "../dom.js";
import { clip, duration, plural } from "../format.js";
import { pick, readable } from "../json.js";
import { badge, callLink, facts, sessionLink, status } from "./cells.js";
import { dialog } from "./dialog.js";
import { changeLines, diff } from "./diff.js";
import { note } from "./notices.js";
import { inChunks } from "./chunks.js";
import { longText } from "./text.js";
import { tree } from "./tree.js";

const CHUNK_SIZE = 50;
const MOST_MASKED = 50;
const CREDENTIALS_NEEDED = "urn:mcp-audit:credentials-needed";
const MASKS = {
  time: "current time",
  uuid: "fresh UUID",
  issued: "issued value",
  secret: "secret's fingerprint",
  pattern: "your pattern",
};

const cards = (items, draw) => h("div.stack.tight", inChunks(items, CHUNK_SIZE, draw));

const title = ({ name, method }) => h("b", clip(name ?? method, 200));

function step(each, open) {
  const answers = each.answers.map((answer) =>
    h("p", h("span.dim", "Answer, if the server asks: "), h("code", longText(answer))),
  );
  const summary = [title(each), h("span.gist", readable(clip(pick(each.params, "arguments") ?? each.params, 300)))];
  return folded("panel.entry", summary, () => h("div.stack.tight", each.params && tree(each.params), answers), open);
}

const field = (label, input) => h("label.field", h("span", label), input);

// With any other `autocomplete`, a password manager would fill in the admin token and have it sent to the server.
const secretInput = (name, required) => h("input", { type: "password", name, required, autocomplete: "new-password" });

const textInput = (placeholder) => h("input", { type: "text", placeholder, spellcheck: "false" });

const typedValues = (holder) =>
  Object.fromEntries([...holder.querySelectorAll("input")].flatMap(({ name, value }) => (value ? [[name, value]] : [])));

/** What the user supplies. It keeps its values from one try to the next. */
function replayForm(plan) {
  const secretField = ({ what, fingerprint }) =>
    field(`${what} Type the value to send.`, secretInput(fingerprint, true));
  const headerField = (name, why) =>
    field(`The ${name} header ${why}. Type its value, or leave it out.`, secretInput(name, false));
  const secrets = plan.missing.map(secretField);
  const headers = plan.withheld_headers.map((name) => headerField(name, "of the original is not sent"));
  const [ignored, mask, strict] = [textInput("elapsed"), textInput("took \\d+ ms"), h("input", { type: "checkbox" })];
  const element = h(
    "div.stack.tight",
    secrets,
    headers,
    field("Ignore in the comparison (paths, separated by spaces)", ignored),
    field("Let this part of a text vary (a regular expression)", mask),
    h("label", strict, " Strict: count current times, fresh UUIDs and issued ids as differences"),
  );
  return {
    element,
    options: () => ({
      secrets: Object.assign({}, ...secrets.map(typedValues)),
      headers: Object.assign({}, ...headers.map(typedValues)),
      ignore: ignored.value.match(/\S+/g) ?? [],
      mask: mask.value ? [mask.value] : [],
      strict: strict.checked,
    }),
    /** The server refused, whether or not the original had credentials. */
    askForCredentials() {
      if (!element.querySelector("[name=authorization]")) {
        headers.push(headerField("authorization", "may be what the server needs"));
        element.prepend(headers.at(-1));
      }
      element.querySelector("[name=authorization]").focus();
    },
  };
}

function confirmation(plan, blockers, form) {
  return [
    facts(
      {
        "Goes to": h("code", plan.destination),
        Server: plan.server,
        Protocol: `${plan.transport} ${plan.protocol_version ?? ""}`,
        "With headers": plan.headers.join(", "),
        Sends: plural(plan.steps.length, "call"),
      },
      "pairs",
    ),
    blockers.map(({ what, remedy }) => note("bad", `${what} ${remedy}`)),
    !blockers.length && note("warn", "The server will really run this again, with all its side effects."),
    plan.notes.map((text) => note("neutral", text)),
    !blockers.length && form.element,
    cards(plan.steps, (each) => step(each, plan.steps.length === 1)),
  ];
}

const side = (result) =>
  result ? [status(result), " ", callLink(result.call_id, duration(result.duration_ms))] : "not called";

const isUnchecked = (call) => call.differs.join() === "unchecked";

function replacements(verb, items) {
  const line = ({ path, kind, before, after }) =>
    h("p.dim", `${verb} ${MASKS[kind]} at `, h("code", clip(path, 200)), `: ${clip(before, 80)} → ${clip(after, 80)}`);
  const more = items.length - MOST_MASKED;
  return [items.slice(0, MOST_MASKED).map(line), more > 0 && h("p.dim", `and ${more} more`)];
}

function comparison(call) {
  const verdict = isUnchecked(call) ? "unknown" : call.differs.length ? "differs" : "same";
  const summary = [
    title(call),
    h("span.gist", [...call.differs, call.masked.length && `${call.masked.length} masked`].filter(Boolean).join(", ")),
    badge(verdict, call.differs.length ? "bad" : "good"),
  ];
  const body = () =>
    h(
      "div.stack.tight",
      facts(
        {
          Recorded: side(call.before),
          Replayed: side(call.after),
          Error: call.after?.error && longText(call.after.error),
        },
        "pairs",
      ),
      call.changes.length > 0 && diff(call.changes.flatMap(changeLines)),
      replacements("Sent the", call.carried),
      replacements("Masked the", call.masked),
      call.notes.map((text) => note("neutral", text)),
    );
  return folded("panel.entry", summary, body, call.differs.length > 0);
}

function report(outcome) {
  const changed = outcome.calls.some((call) => call.differs.length && !isUnchecked(call));
  const failure = changed ? "The replay differs from the recording." : "The replay could not be compared.";
  const verdict = outcome.differs ? failure : "The replay matches the recording.";
  const masked = outcome.calls.reduce((sum, call) => sum + call.masked.length, 0);
  return [
    note(
      outcome.differs ? "warn" : "good",
      h("b", verdict),
      masked > 0 && h("span", `${plural(masked, "value")} masked.`),
      outcome.session_id && h("span", "Recorded as ", sessionLink(outcome.session_id)),
    ),
    outcome.notes.map((text) => note("neutral", text)),
    cards(
      outcome.calls.toSorted((a, b) => Boolean(b.differs.length) - Boolean(a.differs.length)),
      comparison,
    ),
    outcome.stderr.length > 0 && h("pre", longText(outcome.stderr.join("\n"))),
  ];
}

function replay(id) {
  const box = dialog(
    `Replay ${String(id).startsWith("s") ? "session" : "call"} ${id}`,
    h("p.dim", "Reading the recording…"),
  );
  const result = h("div.stack.tight");

  async function run({ digest }, form) {
    result.remove();
    const body = { yes: true, digest, ...form.options() };
    const outcome = await ask(`replay/${id}`, { method: "POST", body, signal: box.signal }).catch((error) => {
      if (error.type === CREDENTIALS_NEEDED) form.askForCredentials();
      throw error;
    });
    fill(result, report(outcome));
    box.body.prepend(result);
    box.body.scrollTop = 0;
    if (outcome.needs_credentials) form.askForCredentials();
  }

  box.attempt(async () => {
    const plan = await get(`replay/${id}`, {}, box.signal).finally(() => fill(box.body));
    const [blockers, form] = [plan.missing.filter((each) => !each.fingerprint), replayForm(plan)];
    fill(box.body, confirmation(plan, blockers, form));
    if (blockers.length) return;
    const send = box.offer(["Send", "Waiting for the server…", "Send again"], "primary", () => run(plan, form));
    form.element.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault(); // The focus moves to Close, which the same key press must not reach.
      if (!event.repeat) send.click();
    });
  });
}

export const replayButton = (id) => may.replay() && button("Replay", () => replay(id), { "aria-keyshortcuts": "r" });
