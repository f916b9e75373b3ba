// Shows the conversation's turns. It keeps nothing of its own, so what is shown is what is sent.

import { button, byId, copyButton, element } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const transcript = byId("transcript");
const views = new WeakMap(); // by turn, so that an open thought or a selection outlasts a change

/** `actions` has `retry()` and `giveResult(call, text)`, unless a reply is arriving. */
export function showTurns(turns, actions) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  const spoken = turns.filter(({ role }) => role !== "tool");
  const wanted = spoken.map((turn) => {
    if (!views.has(turn)) views.set(turn, turn.role === "user" ? userView(turn) : new ReplyView(turn));
    return views.get(turn);
  });
  const roots = [byId("hint"), ...wanted.map(({ root }) => root)];
  for (const shown of [...transcript.children]) if (!roots.includes(shown)) shown.remove();
  roots.forEach((root, index) => root.isConnected || roots[index - 1].after(root));
  wanted.forEach((view, index) => view.update?.(turns, index === wanted.length - 1 ? actions : null));
  if (atEnd) scrollToEnd(); // unless the reader has scrolled away
}

export function scrollToEnd() {
  transcript.scrollTop = transcript.scrollHeight;
}

export const picture = ({ name, url }) => Object.assign(element("img", "picture"), { src: url, alt: name });

function userView({ content, images }) {
  return { root: element("div", "user text", ...images.map(picture), content) };
}

class ReplyView {
  #turn;
  #shown = "";
  #cards = [];
  #heading = element("summary");
  #thought = element("div", "text");
  #reasoning = element("details", "reasoning", this.#heading, this.#thought);
  #content = element("div", "content");
  #note = element("span", "note");
  #copy = copyButton(() => this.#turn.content);
  #retry = button("Retry");
  #foot = element("div", "foot", this.#note, this.#copy, this.#retry);
  root = element("div", "assistant", this.#reasoning, this.#content, this.#foot);

  constructor(turn) {
    this.#turn = turn;
  }

  update(turns, actions) {
    const { content, reasoning, calls, note, end } = this.#turn;
    this.#reasoning.hidden = !reasoning;
    this.#heading.textContent = end || content || calls.length ? "Thought" : "Thinking…";
    if (reasoning !== this.#thought.textContent) this.#thought.append(reasoning.slice(this.#thought.textContent.length));
    if (content !== this.#shown) showMarkdown(this.#content, (this.#shown = content));
    for (const card of this.#cards.splice(calls.length)) card.remove();
    const later = turns.slice(turns.indexOf(this.#turn));
    calls.forEach((call, index) => {
      const result = later.find((turn) => turn.tool_call_id === call.id);
      this.#showCall((this.#cards[index] ??= this.#newCard()), call, result, actions);
    });
    Object.assign(this.#note, { textContent: note, className: end === "failed" ? "note error" : "note" });
    this.#copy.hidden = !(end && content);
    Object.assign(this.#retry, { hidden: !actions || end === "done", onclick: actions?.retry });
  }

  #newCard() {
    const result = element("input");
    result.placeholder = result.ariaLabel = "The tool's result";
    const form = element("form", "row", result, element("button", "", "Return"));
    const card = element("div", "call", element("div", "code text"), form);
    this.#foot.before(card);
    return card;
  }

  /** The reader plays each tool. */
  #showCall({ firstChild: code, lastChild: form }, call, result, actions) {
    const text = `${call.function.name}(${call.function.arguments})`;
    if (code.textContent !== text) code.textContent = text;
    form.hidden = !this.#turn.end;
    if (result) form[0].value = result.content;
    form[0].disabled = form[1].disabled = Boolean(result) || !actions;
    form.onsubmit = (event) => {
      event.preventDefault();
      actions.giveResult(call, form[0].value);
    };
  }
}
