// The server's models: the menu that picks one, and the list of their states.

import { button, byId, element, onChange } from "./dom.js";
import { request } from "./server.js";

const menu = byId("model");
let models = [];
let wanted = ""; // the reader's own choice

export const chosenModel = () => models.find(({ names }) => names.includes(menu.value)) ?? {};
export const speechModel = () => [chosenModel(), ...models].find(({ purpose }) => purpose === "transcribe");

export function chooseModel(name) {
  wanted = name;
}

export function showModels(listed) {
  models = listed;
  drawMenu(models.map(({ names, purpose, state }) => [names, purpose === "generate" && state !== "failed"]));
  drawStates(models);
}

const drawMenu = onChange((entries) => {
  const names = entries.flatMap(([names]) => names);
  const chosen = names.includes(wanted) ? wanted : entries.find(([, chats]) => chats)?.[0][0];
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  menu.hidden = false;
});

const drawStates = onChange((models) => {
  byId("models-card").hidden = models.length === 1 && models[0].pinned;
  const focused = byId("models").querySelector(":focus")?.value;
  byId("models").replaceChildren(...models.map(entry));
  [...byId("models").querySelectorAll("button")].find(({ value }) => value === focused)?.focus();
});

function entry({ name, state, error, pinned }) {
  const verb = state === "unloaded" || state === "failed" ? "Load" : "Unload";
  const problem = element("div", "note error text", error?.split("\n").at(-1) ?? "");
  const action = button(verb, () =>
    request(`v1/models/${verb.toLowerCase()}`, { body: { model: name } }).catch((refusal) => {
      problem.textContent = refusal.message;
    }),
  );
  Object.assign(action, { value: name, ariaLabel: `${verb} ${name}` });
  const last = pinned && state !== "failed" ? element("span", "note", "pinned") : action;
  return element("li", "", element("span", "name", name), element("span", `state ${state}`, state), last, problem);
}

menu.addEventListener("change", () => chooseModel(menu.value));
