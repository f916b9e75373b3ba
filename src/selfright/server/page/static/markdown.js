// The Markdown that models write, as elements. HTML stays text, and an image becomes a link to it.

import { copyButton, element } from "./dom.js";

const DEEPEST = 12;
// No two parts of a pattern may take the same characters, or a near miss would take cubic time.
const FENCE = /^( *)(`{3,}|~{3,}(?!~))([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)$/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// The spans are bounded, or a line of unclosed marks would take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]()#|>-])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{1,500})\]\((?<url>(?:https?:\/\/|mailto:)[^\s()]{1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,1000}?|\*\S.{0,1000}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>\S.{0,1000}?)(?<!\s)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,1000}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

/** Fills `target`, and leaves alone the blocks that it already shows: a reply grows at its end. */
export function showMarkdown(target, text) {
  const made = blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);
  const kept = made.findIndex((block, index) => !block.isEqualNode(target.children[index] ?? null));
  const from = kept < 0 ? made.length : kept;
  [...target.children].slice(from).forEach((block) => block.remove());
  target.append(...made.slice(from));
}

/** It takes the lines from the front of `lines`. */
function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", "", lines.join("\n"))];
  const made = [];
  while (lines.length) {
    if (lines[0].trim()) made.push((readerOf(lines) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return made;
}

function readerOf([line, next = ""]) {
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return (lines) => lines.shift() && element("hr");
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(next)) return table;
}

function takeWhile(lines, wanted) {
  const taken = [];
  while (lines.length && wanted(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.match(/^ */)[0].length;
const outdent = (line, spaces) => line.slice(Math.min(indentOf(line), spaces));

function paragraph(lines) {
  const text = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerOf(lines))];
  return element("p", "", ...inline(text.join("\n").trim()));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 2, 6)}`, "", ...inline(text.trim()));
}

function codeBlock(lines) {
  const [, indent, fence, info] = lines.shift().match(FENCE);
  const [language] = info.trim().split(/\s/, 1);
  const closing = new RegExp(`^ *${fence}+ *$`);
  const inside = takeWhile(lines, (line) => !closing.test(line));
  const code = inside.map((line) => outdent(line, indent.length)).join("\n");
  lines.shift();
  const caption = element("figcaption", "", element("span", "", language), copyButton(() => code));
  return element("figure", "", caption, element("pre", "code", code));
}

function quote(lines, depth) {
  const inside = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", "", ...blocks(inside, depth + 1));
}

function list(lines, depth) {
  const isNumbered = (line) => /\d/.test(line.match(ITEM)[2]);
  const [numbered, indent] = [isNumbered(lines[0]), indentOf(lines[0])];
  const made = element(numbered ? "ol" : "ul");
  if (numbered) made.start = parseInt(lines[0]);
  while (lines.length && readerOf(lines) === list && isNumbered(lines[0]) === numbered) {
    const width = lines[0].match(ITEM)[0].length;
    const first = lines.shift().slice(width);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent + 1);
    made.append(element("li", "", ...blocks([first, ...rest.map((line) => outdent(line, width))], depth + 1)));
  }
  return made;
}

function table(lines) {
  const row = (tag) => (line) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", "", ...cells.map((cell) => element(tag, "", ...inline(cell.trim()))));
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("div", "table", element("table", "", row("th")(head), ...body.map(row("td"))));
}

function inline(text) {
  const made = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    made.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

function span({ escaped, code, label, url, ...marked }) {
  if (escaped) return escaped;
  if (code) return element("code", "code", code);
  if (url) {
    const where = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
    return Object.assign(element("a", "", ...inline(label)), where);
  }
  const tag = ["strong", "del", "em"].find((name) => marked[name]);
  return element(tag, "", ...inline(marked[tag]));
}
