// Requests to the recorder. The token travels only as a bearer header, which no other site can make a browser send.

import { decode } from "./json.js";

const TOKEN_KEY = "mcp-audit.token";
const ROLES = ["viewer", "operator", "admin"];
const VERBATIM = ["payload", "rpc_id", "client_capabilities", "server_capabilities"];

export class ApiError extends Error {
  /** `status` is 0 when there was no answer. `type` is that of the problem document. */
  constructor(status, message, type) {
    super(message);
    this.status = status;
    this.type = type;
  }
}

export const hasToken = () => localStorage.getItem(TOKEN_KEY) !== null;

/** Who is signed in: by a token that this browser keeps, or by a sign-in proxy. */
export let me = null;

export const signedIn = () => hasToken() || me !== null;

/** Asks who is signed in. Gives the recorder's refusal if a sign-in proxy names someone who is no reader. */
export async function loadMe(signal) {
  try {
    me = await (await (hasToken() ? request("me", { signal }) : send("me", { signal }, null))).json();
  } catch (error) {
    if (hasToken() || signal.aborted) throw error;
    me = null;
    if (error.status === 403) return error;
  }
}

const hasRole = (role) => me !== null && ROLES.indexOf(me.role) >= ROLES.indexOf(role);
const hasWholeServers = () => !/(^|\s)-?(caller|group):/i.test(me.scope ?? "");

/** What the page offers. The recorder decides again for each request. */
export const may = {
  seePayloads: () => me?.payloads === true,
  seeAccessLog: () => may.seePayloads() && !me.scope,
  approve: () => hasRole("operator") && me.payloads,
  replay: () => may.approve() && hasWholeServers(),
  accept: () => may.replay(),
  delete: () => hasRole("admin"),
};

/** Calls `listener` when this tab or another signs in or out. */
export function onAuthChange(listener) {
  addEventListener("storage", (event) => {
    if (![TOKEN_KEY, null].includes(event.key)) return;
    me = null;
    listener();
  });
}

/** A token is kept only once the recorder has accepted it, so a bad link cannot sign anyone out. */
export async function signIn(token) {
  await send("pulse", {}, token);
  localStorage.setItem(TOKEN_KEY, token);
}

export function signOut() {
  localStorage.removeItem(TOKEN_KEY);
  dispatchEvent(new StorageEvent("storage", { key: TOKEN_KEY }));
}

async function send(path, { params = {}, body, ...options }, token) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== ""));
  const headers = body ? { "content-type": "application/json" } : {};
  if (token !== null) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  let response;
  try {
    response = await fetch(`api/v1/${path}?${query}`, { ...options, headers, body: body && JSON.stringify(body) });
  } catch (error) {
    if (options.signal?.aborted && error.name !== "TimeoutError") throw error;
    throw new ApiError(0, "The recorder does not answer. Is mcp-audit still running?");
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The recorder answered ${response.status}.`, problem.type);
}

/** The response itself. `options` are those of fetch, with `params` for the query and `body` as a value. */
export async function request(path, options = {}) {
  const token = localStorage.getItem(TOKEN_KEY);
  try {
    return await send(path, options, token);
  } catch (error) {
    if (error.status === 401 && localStorage.getItem(TOKEN_KEY) === token) signOut();
    throw error;
  }
}

/** The answer's JSON. Recorded values, and those of the keys in `verbatim`, stay JSON text. */
export async function ask(path, { verbatim = [], ...options } = {}) {
  return decode(await (await request(path, options)).text(), new Set([...VERBATIM, ...verbatim]));
}

export const get = (path, params, signal) => ask(path, { params, signal });
