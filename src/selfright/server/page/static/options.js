// The fields under Options, as those of a request. A wrong one is opened, and marked with its error.

import { byId } from "./dom.js";

const BY_PARAM = {
  temperature: "temperature",
  max_tokens: "max-tokens",
  reasoning_effort: "thinking",
  tool_choice: "tool-choice",
  tools: "tools",
};
const fields = [...byId("options").querySelectorAll("input, select, textarea")];

export const optionValues = () => Object.fromEntries(fields.map(({ id, value }) => [id, value]));

export function restoreOptions(values = {}) {
  for (const field of fields) field.value = values[field.id] ?? field.value;
}

/** The system prompt and the request's fields, or null once a wrong option has been shown. */
export function readOptions() {
  clearError();
  try {
    const choice = byId("tool-choice").value;
    const extra = jsonIn("extra") ?? {};
    if (extra.constructor !== Object) throw ["extra", "This must be a JSON object."];
    const request = {
      temperature: numberIn("temperature"),
      max_tokens: numberIn("max-tokens"),
      reasoning_effort: byId("thinking").value || null,
      ...(choice && { tools: jsonIn("tools"), tool_choice: choice }),
      ...extra,
    };
    return { system: byId("system").value.trim(), request, extra };
  } catch ([id, message]) {
    showError(id, message);
    return null;
  }
}

/** Shows the server's refusal at its option. False if it is about something else. */
export function showRefusal({ param, message }, { extra }) {
  const name = param?.match(/^\w+/)?.[0];
  const id = Object.hasOwn(extra, name) ? "extra" : BY_PARAM[name];
  if (id) showError(id, message);
  return Boolean(id);
}

function numberIn(id) {
  const field = byId(id);
  if (!field.validity.valid) throw [id, field.validationMessage];
  return field.value === "" ? null : Number(field.value);
}

function jsonIn(id) {
  try {
    return JSON.parse(byId(id).value.trim() || "null");
  } catch (error) {
    throw [id, `This is not valid JSON: ${error.message}`];
  }
}

function showError(id, message) {
  byId("options").open = true;
  byId("option-error").textContent = `${byId(id).labels[0].firstChild.data.trim()}: ${message}`;
  byId(id).ariaInvalid = "true";
  byId(id).focus();
}

function clearError() {
  byId("option-error").textContent = "";
  for (const field of fields) field.ariaInvalid = null;
}

byId("options").addEventListener("input", clearError);
