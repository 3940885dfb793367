// Finds text in a whole payload, whatever its letter case and JSON escapes.

import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { scrollingText } from "./text.js";

const MOST_MATCHES = 10000;

const WORD = /^word:/i;
// As in filters, scripts without spaces have no word boundaries, and 1042 is not a word of 0.1042 or a-1042.
const LETTER = "(?![\\u2e80-\\ud7af])[\\p{L}\\p{N}_]";

/** The first text that a filter looks for, with its `word:` if it has one, or the empty string. */
export function searchedText(terms) {
  const term = terms.find((each) => WORD.test(each) || !/^(?:-|[a-z][\w.]*:(?!\/\/))/i.test(each)) ?? "";
  const [key, plain] = [WORD.test(term) ? "word:" : "", term.replace(WORD, "")];
  if (plain.startsWith('"')) return key + plain.slice(1, plain.lastIndexOf('"')).replace(/\\(.)/g, "$1");
  const pieces = plain.split(",")[0].split("*");
  return pieces.length > 1 ? pieces.toSorted((a, b) => b.length - a.length)[0] : key + pieces[0];
}

function patternOf(wanted) {
  const isWord = /^word:./i.test(wanted);
  const text = isWord ? wanted.replace(WORD, "") : wanted;
  const bounded = (edge) => isWord && new RegExp(edge, "u").test(text);
  const before = bounded(`^${LETTER}`) ? `(?<!${LETTER}[.@+\\-]?)` : "";
  const after = bounded(`${LETTER}$`) ? `(?![.@+\\-]?${LETTER})` : "";
  return new RegExp(before + text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&") + after, "giu");
}

function matches(text, wanted) {
  const found = [];
  for (const match of text.matchAll(patternOf(wanted))) {
    if (found.push([match.index, match.index + match[0].length]) > MOST_MATCHES) break;
  }
  return found;
}

/** `loadText` gives the whole text. `showText` puts an element with it in the page. Enter goes to the next match. */
export function findBox(loadText, showText) {
  const input = h("input", { type: "search", placeholder: "Find", "aria-label": "Find in this payload", onkeydown });
  const tally = h("span.dim", { role: "status" });
  let [loading, reader, wanted, found, place] = [null, null, "", [], -1];

  async function step(by) {
    const text = await (loading ??= loadText()).catch((error) => ((loading = null), fill(tally, error.message)));
    if (text === undefined || !input.value) return;
    if (input.value !== wanted) [wanted, found, place] = [input.value, matches(text, input.value), by > 0 ? -1 : 0];
    if (!found.length) return fill(tally, "No match");
    place = (place + by + found.length) % found.length;
    fill(tally, `${count(place + 1)} of ${found.length > MOST_MATCHES ? "many" : count(found.length)}`);
    reader ??= scrollingText(text);
    if (!reader.element.isConnected) showText(reader.element);
    reader.show(...found[place]);
  }

  function onkeydown(event) {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
  }

  return { element: h("span.find", tally, input), find: (text) => ((input.value = text), step(1)) };
}
