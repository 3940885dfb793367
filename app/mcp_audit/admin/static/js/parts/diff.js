// Differences, as lines that were and lines that are.

import { h } from "../dom.js";
import { plural } from "../format.js";
import { longText } from "./tree.js";

const MOST_LINES = 600;
const CONTEXT = 200;

/** `text` with the words in which it differs from `other` marked. */
function pointedOut(tag, text, other) {
  if (other === undefined) return longText(text);
  const [mine, theirs] = [text, other].map((each) => each.split(/\b/));
  let [start, end] = [0, 0];
  const most = Math.min(mine.length, theirs.length);
  while (start < most && mine[start] === theirs[start]) start++;
  while (end < most - start && mine.at(-1 - end) === theirs.at(-1 - end)) end++;
  const [before, changed, after] = [[0, start], [start, mine.length - end], [mine.length - end]].map((range) => mine.slice(...range).join(""));
  return [before.length > CONTEXT ? `…${before.slice(-CONTEXT)}` : before, h(tag, longText(changed)), longText(after, CONTEXT)];
}

/** A line starts with `- `, with `+ `, or with neither and then names the place. */
export function diff(lines) {
  const side = (index, sign) => (lines[index]?.startsWith(sign) ? lines[index].slice(2) : undefined);
  const line = (text, index) => {
    if (text.startsWith("- ")) return h("div.bad", pointedOut("del", text.slice(2), side(index + 1, "+ ")));
    if (text.startsWith("+ ")) return h("div.good", pointedOut("ins", text.slice(2), side(index - 1, "- ")));
    return h("div.place", longText(text));
  };
  const rest = lines.length - MOST_LINES;
  return h("div.diff", lines.slice(0, MOST_LINES).map(line), rest > 0 && h("div.place", `and ${plural(rest, "more line")}`));
}

/** The lines for a value that was `before` and is `after`. Either may be null. */
export const changeLines = ({ path, before, after }) => [path || "(whole)", before != null && `- ${before}`, after != null && `+ ${after}`].filter(Boolean);
