// Asks for the token. The address stays as it is, so a link leads to its view afterwards.

import { signIn } from "../api.js";
import { fill, h } from "../dom.js";
import { note } from "../parts/notices.js";

export function signInView(view, refusal, done) {
  const input = h("input", { id: "token", type: "password", required: true, autocomplete: "current-password" });
  const errorBox = h("div");
  const refuse = (error) =>
    fill(errorBox, note("bad", error.status === 401 ? "That is not this recorder's token." : error.message));

  function onsubmit(event) {
    event.preventDefault();
    const [typed, inLink] = input.value.trim().split("#token=");
    signIn(inLink === undefined ? typed : new URLSearchParams(`token=${inLink}`).get("token")).then(done, refuse);
  }

  view.root.append(
    h(
      "form.panel.signin",
      { onsubmit },
      h("h1", "Sign in"),
      h(
        "p.dim",
        "Open the link that mcp-audit printed when it started, or paste your key or what ",
        h("code", "mcp-audit token"),
        " prints.",
      ),
      h("label", { for: "token" }, "Reader's key or admin token"),
      input,
      errorBox,
      h("button.primary", "Sign in"),
      h("p.dim", "This browser stays signed in until you sign out."),
    ),
  );
  if (refusal) refuse(refusal);
  view.failed(null);
  input.focus();
}
