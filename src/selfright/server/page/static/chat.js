// The conversation: what is sent, and how a reply is shown as it arrives.

import { byId, element } from "./dom.js";
import { chunks, request } from "./server.js";

const transcript = byId("transcript");
let messages = [];
let running = null; // the AbortController of the reply that is arriving

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = byId("message").value;
    if (running || !content.trim()) return;
    byId("message").value = "";
    say({ role: "user", content });
    reply();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    transcript.replaceChildren(byId("hint"));
  });
}

export function allowChat(generates) {
  byId("message").disabled = byId("send").disabled = !generates;
  byId("hint").textContent = generates
    ? "Send a message. If the worker dies while it answers, the reply pauses and then goes on."
    : "This model embeds, classifies or scores text. It does not chat.";
}

function say(message) {
  messages.push(message);
  transcript.append(element("div", "user text", message.content));
  for (const control of transcript.querySelectorAll(".call form *")) control.disabled = true;
}

function jsonIn(id, what) {
  try {
    return JSON.parse(byId(id).value.trim() || "null");
  } catch (error) {
    throw new Error(`${what} are not valid JSON: ${error.message}`);
  }
}

function requestBody() {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const system = byId("system").value.trim();
  const choice = byId("tool-choice").value;
  const hasResult = messages.at(-1).role === "tool"; // demanding another call would never end
  return {
    model: byId("model").value,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    reasoning_effort: byId("thinking").value || null,
    ...(choice && { tools: jsonIn("tools", "The tools"), tool_choice: hasResult ? "auto" : choice }),
    ...jsonIn("extra", "The other fields"),
    n: 1,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  transcript.ariaBusy = String(Boolean(controller));
}

async function reply() {
  const history = messages; // Clear may replace them meanwhile
  const shown = new Reply();
  setRunning(new AbortController());
  try {
    const options = { body: requestBody(), signal: running.signal };
    for await (const chunk of chunks(await request("v1/chat/completions", options))) {
      following(() => shown.add(chunk));
    }
  } catch (error) {
    following(() => shown.fail(error));
  }
  const message = shown.message();
  if (message.content || message.tool_calls.length) {
    history.push(message);
    following(() => shown.askForResults());
  } else if (history.at(-1).role === "user") {
    // Templates want the roles to alternate, so an unanswered message goes back to its box.
    const { content } = history.pop();
    if (history === messages) byId("message").value ||= content;
  }
  setRunning(null);
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

class Reply {
  #began = performance.now();
  #firstToken = null;
  #cutOff = false;
  #calls = [];
  #thought = element("div", "text");
  #reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thought);
  #content = element("div", "content text");
  #note = element("div", "note", "Waiting for the first token");

  constructor() {
    this.#reasoning.hidden = this.#reasoning.open = true;
    transcript.append(element("div", "assistant", this.#reasoning, this.#content, this.#note));
    transcript.scrollTop = transcript.scrollHeight;
  }

  add({ choices: [choice], usage }) {
    this.#firstToken ??= performance.now();
    if (!choice) return this.#summarise(usage);
    const { reasoning, content, tool_calls: calls = [] } = choice.delta;
    this.#note.textContent = "";
    this.#cutOff = choice.finish_reason === "length";
    if (reasoning) {
      this.#reasoning.hidden = false;
      this.#thought.append(reasoning);
    }
    if (content) this.#content.append(content);
    // A call's first piece names it, and the others continue its arguments.
    for (const { index, ...piece } of calls) {
      if (index in this.#calls) {
        this.#calls[index].call.function.arguments += piece.function.arguments;
      } else {
        this.#calls[index] = { call: piece, card: element("div", "call", element("div", "code text")) };
        this.#note.before(this.#calls[index].card);
      }
      const { call, card } = this.#calls[index];
      card.firstChild.textContent = `${call.function.name}(${call.function.arguments})`;
    }
  }

  fail(error) {
    const stopped = error.name === "AbortError";
    this.#note.textContent = stopped ? "Stopped" : error.message;
    this.#note.classList.toggle("error", !stopped);
  }

  message() {
    return {
      role: "assistant",
      content: this.#content.textContent,
      reasoning: this.#thought.textContent,
      tool_calls: this.#calls.map(({ call }) => call),
    };
  }

  /** The reader plays each tool. The model goes on once every call has its result. */
  askForResults() {
    let missing = this.#calls.length;
    for (const { call, card } of this.#calls) {
      const [result, button] = [element("input", ""), element("button", "", "Return")];
      result.placeholder = result.ariaLabel = "The tool's result";
      const form = element("form", "row", result, button);
      form.addEventListener("submit", (event) => {
        event.preventDefault();
        result.disabled = button.disabled = true;
        messages.push({ role: "tool", tool_call_id: call.id, content: result.value });
        if (--missing === 0) reply();
      });
      card.append(form);
    }
  }

  #summarise({ completion_tokens: tokens }) {
    const seconds = (performance.now() - this.#firstToken) / 1000;
    this.#note.textContent = [
      `${tokens} tokens`,
      `first after ${Math.round(this.#firstToken - this.#began)} ms`,
      tokens > 1 && seconds > 0.05 && `${Math.round((tokens - 1) / seconds)} tokens/s`,
      this.#cutOff && "cut off at the token limit",
    ]
      .filter(Boolean)
      .join(" · ");
  }
}
