// Deletes a session, after asking.

import { href } from "../address.js";
import { request } from "../api.js";
import { button, h } from "../dom.js";
import { plural } from "../format.js";
import { dialog } from "./dialog.js";
import { toast } from "./notices.js";

function ask({ id, calls, server }) {
  const box = dialog(`Delete session ${id}?`,
    h("p", `Its ${plural(calls, "call")} to ${server} and all its frames are removed for good. This cannot be undone.`),
    h("p.dim", "The chain notes the deletion and still verifies. Exports, log files and backups keep their copies."));
  box.offer("Delete", "danger", async () => {
    await request(`sessions/${id}`, { method: "DELETE" });
    toast(`Deleted session ${id}`);
    location.replace(href("sessions"));
  });
}

export const deleteButton = (session) => button("Delete", () => ask(session), { class: "error" });
