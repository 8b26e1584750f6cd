// Memory against the budget, throughput, and the engine's counters.

import { byId, size } from "./dom.js";

const WINDOW_SECONDS = 60;
const LONGEST_GAP_SECONDS = 10;

let previous = null;
let samples = [];

export function showStats(stats) {
  // A tenant among others is told only of its own tokens.
  const seesAll = "budget_bytes" in stats;
  for (const card of document.querySelectorAll(".gauge")) {
    card.hidden = !seesAll && !(stats.chat && card.matches(".throughput"));
  }
  showThroughput(stats.chat ? stats.generated_tokens : (stats.turns ?? 0), stats.chat ? "tokens" : "turns");
  if (!seesAll) return;
  showMemory(stats);
  for (const cell of document.querySelectorAll("[data-stat]")) {
    cell.textContent = stats[cell.dataset.stat].toLocaleString();
  }
}

function showMemory({ resident_bytes: resident, cached_bytes: cached, budget_bytes: budget }) {
  byId("resident").textContent = size(resident);
  byId("budget").textContent = `of ${size(budget)}`;
  byId("cached").textContent = size(cached);
  for (const [name, bytes] of Object.entries({ resident, cached })) {
    byId(`meter-${name}`).style.width = bytes ? `max(3px, ${(100 * bytes) / budget}%)` : "0";
  }
  Object.assign(byId("meter"), {
    ariaValueMax: budget,
    ariaValueNow: resident,
    ariaValueText: `${size(resident)} of ${size(budget)}`,
  });
}

function showThroughput(total, unit) {
  const time = performance.now() / 1000;
  // A restarted server counts from zero again, and a hidden page has not been watching.
  if (!previous || total < previous.total || time - previous.time > LONGEST_GAP_SECONDS) samples = [];
  else samples.push({ time, rate: (total - previous.total) / (time - previous.time) });
  previous = { time, total };
  samples = samples.filter((sample) => time - sample.time < WINDOW_SECONDS + 2);

  const peak = Math.max(0, ...samples.map((sample) => sample.rate));
  const format = (rate) => rate.toLocaleString([], { maximumFractionDigits: rate < 10 ? 1 : 0 });
  byId("rate").textContent = samples.length ? format(samples.at(-1).rate) : "–";
  byId("rate-unit").textContent = `${unit} a second`;
  byId("peak").textContent = peak ? `peak ${format(peak)} in the last minute` : "";

  const x = (sample) => 100 * (1 - (time - sample.time) / WINDOW_SECONDS);
  const line = samples.map((sample) => `${x(sample)},${94 - (88 * sample.rate) / (peak || 1)}`).join("L");
  byId("chart-line").setAttribute("d", line && `M${line}`);
  byId("chart-area").setAttribute("d", line && `M${line}V100H${x(samples[0])}Z`);
}
