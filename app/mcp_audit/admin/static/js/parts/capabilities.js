// What the client and the server each said that they can do.

import { h } from "../dom.js";
import { clip } from "../format.js";
import { members } from "../json.js";
import { badge } from "./cells.js";
import { copyButton } from "./copy.js";

const USUAL = {
  Client: ["elicitation", "roots", "sampling", "tasks"],
  Server: ["completions", "logging", "prompts", "resources", "tasks", "tools"],
};
const MOST = 100;

function option([name, value]) {
  const label = clip(["true", "false", "{}"].includes(value) ? String(name) : `${name}: ${value}`, 200);
  return value === "false" ? h("s.badge.calm", { title: "false" }, label) : badge(label, "busy");
}

function side(role, name, version, declared) {
  const offered = new Map([...members(declared)].slice(0, MOST));
  const row = (key) =>
    h(offered.has(key) ? "li" : "li.dim", h("span.tick", offered.has(key) ? "✓" : "–"), h("code", clip(String(key), 200)),
      offered.has(key) ? [...members(offered.get(key))].slice(0, MOST).map(option) : h("span.unseen", "not offered"));
  const known = declared !== "null";
  return h("section.panel",
    h("header", h("h2", `${role} capabilities`), h("span.dim.grow", clip([name, version].filter(Boolean).join(" "), 200)), known && copyButton("Copy", () => declared)),
    known ? h("ul.capabilities", [...new Set([...offered.keys(), ...USUAL[role]])].map(row)) : h("footer", "None were declared in the recorded traffic."));
}

export const capabilities = (session) => [
  side("Client", session.client, session.client_version, session.client_capabilities),
  side("Server", session.server_name ?? session.server, session.server_version, session.server_capabilities),
];
