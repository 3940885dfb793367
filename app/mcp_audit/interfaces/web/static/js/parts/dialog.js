// A modal dialog. The browser keeps the focus inside it, and closes it on Escape.

import { button, fill, h } from "../dom.js";
import { note } from "./notices.js";

export function dialog(title, ...content) {
  const closing = new AbortController();
  const [body, errorBox] = [h("div.body", content), h("div")];
  // The Close button has the focus at first, so that a stray Enter confirms nothing.
  const leave = button("Close", () => element.close(), { autofocus: true });
  const footer = h("footer", leave);
  const onclose = () => (closing.abort(), element.remove());
  const element = h("dialog", { "aria-label": title, onclose }, h("h2", title), body, errorBox, footer);
  document.body.append(element);
  element.showModal();

  /** Do `work`, and show its error if it fails. */
  async function attempt(work) {
    fill(errorBox);
    try {
      await work();
    } catch (error) {
      fill(errorBox, note("bad", error.message));
    }
  }

  /**
   * Add the button that does the dialog's job, and give it back. It cannot be pressed twice at once. Once `work` is
   * done it goes or, if there is an `againLabel`, stays under that name.
   */
  function offer([firstLabel, busyLabel, againLabel], style, work) {
    let label = firstLabel;
    const control = button(label, act, { class: style });
    function show(busy) {
      control.disabled = busy;
      fill(control, busy ? busyLabel : label);
      // A request that has been sent cannot be cancelled.
      fill(leave, busy || !control.isConnected || label !== firstLabel ? "Close" : "Cancel");
    }
    async function act() {
      if (![...body.querySelectorAll("input")].every((input) => input.reportValidity())) return;
      leave.focus();
      show(true);
      await attempt(() => work().then(() => (againLabel ? (label = againLabel) : control.remove())));
      show(false);
    }
    footer.append(control);
    show(false);
    return control;
  }

  return { body, signal: closing.signal, attempt, offer, close: () => element.close() };
}
