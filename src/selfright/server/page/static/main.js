// Polls the server once a second while the page is in view, and shows how it is.

import { clearCharts, drawCharts } from "./charts.js";
import { allowChat, startChat } from "./chat.js";
import { byId, element, onChange } from "./dom.js";
import { showModels } from "./models.js";
import { askForKey, request } from "./server.js";

const NOT_READY = { recovering: "Recovering", paused: "Paused" };

const drawState = onChange((text, mood) => {
  Object.assign(byId("state"), { textContent: text, className: `state ${mood}` });
});

const drawRestarts = onChange((restarts, started, replicas, several, recovering) => {
  const entry = (time, facts, text) => {
    const when = [new Date(1000 * time).toLocaleString(), ...facts.filter(Boolean)].join(" · ");
    return element("li", "", element("div", "note", when), element("div", "text", text));
  };
  const entries = restarts.map(({ time, model, replica, cause, recovered_after: seconds }) => {
    const pending = recovering.includes(model) ? "recovering" : "not replaced";
    const outcome = seconds === null ? pending : `recovered in ${seconds.toFixed(1)} s`;
    return entry(time, [several && model, (replicas > 1 || replica) && `replica ${replica}`, outcome], cause);
  });
  const beginning = `The server started.${restarts.length ? "" : " No worker has been replaced since."}`;
  byId("restarts").replaceChildren(...entries.reverse(), ...(started ? [entry(started, [], beginning)] : []));
});

function show(status) {
  const recovering = status.models.filter(({ state }) => state === "recovering").map(({ name }) => name);
  if (status.ready) drawState("Ready", "good");
  else drawState(NOT_READY[status.models[0].state] ?? (status.loading ? "Loading" : "Stopping"), "busy");
  showModels(status.models);
  allowChat(true);
  drawRestarts(status.restarts, status.started, status.replicas, status.models.length > 1, recovering);
  drawCharts(status);
  byId("figures").hidden = false;
}

/** Nothing that the server last said may pass for the present. */
function showNothing(text, mood) {
  drawState(text, mood);
  byId("figures").hidden = true;
  drawRestarts([]);
  clearCharts();
}

async function poll() {
  try {
    if (!document.hidden) {
      const response = await request("page/status", { signal: AbortSignal.timeout(5000) });
      show(await response.json());
    }
  } catch (error) {
    if (error.status === 401) {
      const given = askForKey();
      showNothing("Locked", "busy");
      allowChat(false);
      return given.then(poll);
    }
    showNothing("Server unreachable", "bad");
  }
  setTimeout(poll, 1000);
}

startChat();
poll();
