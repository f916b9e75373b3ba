// The conversation. `turns` is its one record: the transcript, each request and the tab's storage
// are all made from it. Input that gets no reply leaves it, and goes back to its box.

import { draft, giveBack, notify, setDraft } from "./composer.js";
import { button, byId } from "./dom.js";
import { chosenModel, chooseModel, speechModel } from "./models.js";
import { optionValues, readOptions, restoreOptions, showRefusal } from "./options.js";
import { asMessage, cutShort, newReply, receive } from "./reply.js";
import { Unreachable } from "./server.js";
import { scrollToEnd, showTurns } from "./transcript.js";

const STORED = "selfright-chat-1"; // the number is the format's version
const HINTS = {
  locked: "Give the server's API key to start.",
  generate: "Send a message. If the worker dies while it answers, the reply pauses and then goes on.",
  pool: "This model embeds, classifies or scores text. It does not chat.",
  transcribe: "This model transcribes speech. Attach a recording.",
};

const box = byId("message");
let turns = [];
let running = null; // the AbortController of the reply that is arriving
let isOpen = false; // the server has let us in

export function startChat() {
  restore();
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    sendDraft();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendDraft();
  });
  byId("stop").addEventListener("click", () => {
    stop();
    box.focus();
  });
  // A click beside the box, or on a button that has just been disabled, leaves the focus there.
  box.parentElement.addEventListener("mousedown", (event) => event.target === box || event.preventDefault());
  byId("clear").addEventListener("click", clear);
  byId("model").addEventListener("change", show);
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save); // a phone may drop the tab with no other sign
}

export function allowChat(open) {
  const opens = open && !isOpen;
  isOpen = open;
  if (open && byId("notice").classList.contains("unreachable")) notify();
  show();
  if (opens) box.focus({ preventScroll: true });
}

function show() {
  const purpose = isOpen ? (chosenModel().purpose ?? "generate") : "locked";
  const hint = isOpen || !byId("key-form").hidden ? HINTS[purpose] : "";
  if (byId("hint").textContent !== hint) byId("hint").textContent = hint;
  box.disabled = purpose === "locked" || purpose === "pool";
  byId("attach").disabled = box.disabled || (chosenModel().takes_images === false && !speechModel());
  // Send and Stop each keep their place, so that a second click on one never lands on the other.
  byId("send").disabled = purpose !== "generate" || Boolean(running);
  byId("stop").disabled = !running;
  byId("clear").disabled = !turns.length;
  byId("transcript").ariaBusy = String(Boolean(running));
  showTurns(turns, running || purpose !== "generate" ? null : { retry, giveResult });
}

function sendDraft() {
  box.focus();
  const turn = draft();
  if (byId("send").disabled || !(turn.content.trim() || turn.images.length)) return;
  const options = readOptions();
  if (!options) return;
  setDraft("", []);
  turns.push(turn);
  ask(options);
}

function retry() {
  const options = readOptions();
  if (!options) return;
  turns.pop();
  ask(options);
}

/** The model goes on once every call has its result. */
function giveResult({ id }, content) {
  const options = readOptions();
  if (!options) return;
  turns.push({ role: "tool", tool_call_id: id, content });
  const calling = turns.findLastIndex(({ role }) => role === "assistant");
  if (turns.length - calling > turns[calling].calls.length) ask(options);
  else show();
}

async function ask(options) {
  const messages = turns.map(asMessage);
  if (options.system) messages.unshift({ role: "system", content: options.system });
  const body = { model: byId("model").value, messages, ...options.request };
  if (turns.at(-1).role === "tool" && body.tools) body.tool_choice = "auto"; // or it would never end
  const [reply, mine] = [newReply(), (running = new AbortController())];
  turns.push(reply);
  notify();
  show();
  scrollToEnd();
  box.focus();
  try {
    await receive(reply, body, mine.signal, show);
    if (!mine.signal.aborted) settle();
  } catch (error) {
    if (mine.signal.aborted) return;
    cutShort(reply, error);
    if (settle() || showRefusal(error, options)) return;
    notify(error instanceof Unreachable ? "error unreachable" : "error", error.message);
  }
}

function stop() {
  if (!running) return;
  running.abort();
  cutShort(turns.at(-1));
  if (!settle()) notify("", "Stopped before the first token.");
}

/** Ends the last reply. False if there was nothing to keep, and its input has gone back. */
function settle() {
  const { content, reasoning, end } = turns.at(-1);
  const isKept = Boolean(content || reasoning) || end === "done";
  if (!isKept) {
    const [input] = turns.splice(-2);
    if (input.role === "user") giveBack(input);
  }
  running = null;
  show();
  save();
  return isKept;
}

function clear() {
  stop();
  const cleared = turns;
  const replaceTurns = (next, ...notice) => {
    turns = next;
    notify("", ...notice);
    show();
    save();
    box.focus();
  };
  replaceTurns([], "The conversation was cleared. ", button("Undo", () => replaceTurns(cleared)));
}

function save() {
  const state = { turns, draft: draft(), options: optionValues(), model: byId("model").value };
  // A tab stores about 5 MB. Past that the images are left out, and past that, all of it.
  for (const replacer of [null, (name, value) => (name === "images" ? [] : value)]) {
    try {
      return sessionStorage.setItem(STORED, JSON.stringify(state, replacer));
    } catch {
      sessionStorage.removeItem(STORED);
    }
  }
}

function restore() {
  const state = JSON.parse(sessionStorage.getItem(STORED));
  if (state) {
    turns = state.turns;
    setDraft(state.draft.content, state.draft.images);
    restoreOptions(state.options);
    chooseModel(state.model);
  }
  if (turns.at(-1)?.end === null) {
    cutShort(turns.at(-1));
    settle();
  }
  show();
  scrollToEnd();
}
