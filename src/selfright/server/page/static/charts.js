// Small charts of the last two minutes. A series is a function of two successive statuses,
// and its value holds for all the time between them, so it is drawn in steps.

import { byId, element } from "./dom.js";

const SECONDS = 120;
const HEIGHT = 100;
const LONGEST_GAP = 10; // seconds. A hidden page does not poll, and knows nothing of that time

const rate = (name) => (now, before) => (now[name] - before[name]) / (now.time - before.time);
const meanMilliseconds = (name) => (now, before) => {
  const count = now[name].count - before[name].count;
  return count ? (1000 * (now[name].sum - before[name].sum)) / count : null;
};

const CHARTS = [
  { title: "Output", series: { "tokens/s": rate("output_tokens") } },
  { title: "Prompts", series: { "tokens/s": rate("prompt_tokens") } },
  { title: "Time to first token", series: { ms: meanMilliseconds("first_token") } },
  { title: "Time between tokens", series: { ms: meanMilliseconds("between_tokens") } },
  { title: "Queue", series: { running: (now) => now.running, waiting: (now) => now.waiting } },
  { title: "Cache", series: { "% in use": (now) => 100 * now.cache_usage } },
];

let statuses = [];

export function clearCharts() {
  statuses = [];
  byId("charts").replaceChildren();
}

export function drawCharts(status) {
  // A server that has started afresh counts from zero again.
  const kept = (old) => old.started === status.started && old.time > status.time - SECONDS;
  statuses = [...statuses.filter(kept), status];
  byId("charts").replaceChildren(...CHARTS.map((chart) => draw(chart, status)));
}

function draw({ title, series }, status) {
  const x = (time) => (time - status.time + SECONDS).toFixed(1);
  const spans = statuses.slice(1).map((now, i) => [now, statuses[i]]);
  const lines = Object.entries(series).map(([unit, valueOf]) => ({
    unit,
    steps: spans
      .filter(([now, before]) => now.time - before.time < LONGEST_GAP)
      .map(([now, before]) => ({ from: x(before.time), to: x(now.time), value: valueOf(now, before) })),
  }));
  const peak = Math.max(0, ...lines.flatMap(({ steps }) => steps.map(({ value }) => value)));
  const y = (value) => (HEIGHT * (1 - value / (1.1 * peak || 1))).toFixed(1);

  const plot = svg("svg", { viewBox: `0 0 ${SECONDS} ${HEIGHT}`, preserveAspectRatio: "none" });
  const figures = element("div", "figures");
  lines.forEach(({ unit, steps }, index) => {
    // A time is null while nothing runs. Its line is then at zero, and its figure the last measured.
    const figure = element("b", `series-${index}`, shown(steps.findLast(({ value }) => value !== null)?.value));
    figures.append(element("div", "", figure, " ", element("span", "", unit)));
    const area = steps.map(({ from, to, value }) => `M${from},${HEIGHT} V${y(value)} H${to} V${HEIGHT}`);
    const line = steps.map(({ from, to, value }, i) => `${steps[i - 1]?.to === from ? "V" : `M${from},`}${y(value)} H${to}`);
    plot.prepend(
      svg("path", { class: `area series-${index}`, d: area.join(" ") }),
      svg("path", { class: `line series-${index}`, d: line.join(" ") }),
    );
  });
  for (const { time } of status.restarts.filter(({ time }) => time > status.time - SECONDS)) {
    plot.append(svg("path", { class: "restart", d: `M${x(time)},0 V${HEIGHT}` }));
  }
  const scale = ["2 min ago", `peak ${shown(peak)}`].map((text) => element("span", "", text));
  return element("div", "chart card", element("h2", "", title), figures, plot, element("div", "scale", ...scale));
}

function shown(value) {
  return value?.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 10 ? 1 : 0 }) ?? "–";
}

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
