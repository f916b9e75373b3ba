// Polls the server once a second while the page is in view, and shows how it is.

import { drawCharts } from "./charts.js";
import { allowChat, startChat } from "./chat.js";
import { byId, element } from "./dom.js";
import { KEY, request } from "./server.js";

const last = new Map();

/** Redraws only on a change, so that a selection or an open menu survives a poll. */
function onChange(draw, ...values) {
  const now = JSON.stringify(values);
  if (last.get(draw) !== now) draw(...values);
  last.set(draw, now);
}

function drawState(text, mood) {
  Object.assign(byId("state"), { textContent: text, className: mood });
}

function drawModels(names) {
  const menu = byId("model");
  const chosen = menu.value;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  menu.hidden = false;
}

function drawRestarts(restarts, started, replicas) {
  const entry = (time, outcome, text) => {
    const when = [new Date(1000 * time).toLocaleString(), ...outcome].join(" · ");
    return element("li", "", element("div", "note", when), element("div", "text", text));
  };
  const entries = restarts.map(({ time, replica, cause, recovered_after: seconds }) => {
    const outcome = seconds === null ? "recovering" : `recovered in ${seconds.toFixed(1)} s`;
    return entry(time, replicas > 1 || replica ? [`replica ${replica}`, outcome] : [outcome], cause);
  });
  const beginning = `The server started.${restarts.length ? "" : " No worker has been replaced since."}`;
  byId("restarts").replaceChildren(...entries.reverse(), entry(started, [], beginning));
}

function show(status) {
  const recovering = status.restarts.some((restart) => restart.recovered_after === null);
  if (status.ready) onChange(drawState, "Ready", "good");
  else onChange(drawState, recovering ? "Recovering" : "Stopping", "busy");
  onChange(drawModels, status.models.flatMap(({ names }) => names));
  onChange(allowChat, status.models.some(({ purpose }) => purpose !== "pool"));
  onChange(drawRestarts, status.restarts, status.started, status.replicas);
  drawCharts(status);
}

async function poll() {
  try {
    if (!document.hidden) {
      const response = await request("page/status", { signal: AbortSignal.timeout(10_000) });
      show(await response.json());
    }
  } catch (error) {
    if (error.status === 401) return askForKey();
    onChange(drawState, "No answer", "bad");
  }
  setTimeout(poll, 1000);
}

function askForKey() {
  if (sessionStorage.getItem(KEY)) byId("key-label").textContent = "The server refused that key.";
  sessionStorage.removeItem(KEY);
  onChange(drawState, "Locked", "busy");
  byId("key-form").hidden = false;
  byId("key").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, byId("key").value.trim());
  byId("key").value = "";
  byId("key-form").hidden = true;
  poll();
});
startChat();
poll();
