// A view's address: `#/NAME/ID?q=FILTER`.

const encode = (text) => encodeURIComponent(text).replace(/%3A|%2F|%2C/g, decodeURIComponent);

export function href(path, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value);
  return `#/${path}${given.length ? "?" : ""}${given.map(([name, value]) => `${name}=${encode(value)}`).join("&")}`;
}

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [name, id] = path.split("/");
  const params = Object.fromEntries(new URLSearchParams(query));
  // An id becomes part of an API path, where dots would lead elsewhere.
  return { name: name || "overview", id: id?.replace(/[^\w-]/g, "_"), path, params, q: params.q ?? "" };
}

export function go(address) {
  if (location.hash === address) dispatchEvent(new Event("hashchange"));
  else location.hash = address;
}

/** Note a choice, such as an order, in the address without drawing the view again. */
export function remember(params) {
  history.replaceState(history.state, "", href(here().path, { ...here().params, ...params }));
}

/** Removes a sign-in link's token from the address bar and the tab's history, and returns it. */
export function takeToken() {
  if (!location.hash.startsWith("#token=")) return null;
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(history.state, "", "#/");
  return token;
}
