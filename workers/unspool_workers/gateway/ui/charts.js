// Small SVG charts. Each stands beside its figure, so screen readers skip them.

import { h } from "./dom.js";

export const CHART_SECONDS = 60;
const LONGEST_GAP = 5; // seconds without a sample, after which the line breaks
const HEIGHT = 100;

/** The last minute of `samples`, from zero up. */
export function sparkline(samples, valueOf) {
  const now = samples.at(-1).at;
  const top = Math.max(...samples.map(valueOf)) * 1.1 || 1;
  const runs = [];
  samples.forEach((sample, index) => {
    if (!index || sample.at - samples[index - 1].at > LONGEST_GAP) runs.push([]);
    const [x, y] = [CHART_SECONDS + sample.at - now, HEIGHT * (1 - valueOf(sample) / top)];
    runs.at(-1).push([x.toFixed(2), y.toFixed(1)]);
  });
  const line = (run) => `M${run.join("L")}`;
  const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0]}Z`;
  const viewBox = `0 -4 ${CHART_SECONDS} ${HEIGHT + 8}`;
  return h("svg", { class: "sparkline", viewBox, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("line", { x2: CHART_SECONDS, y1: HEIGHT, y2: HEIGHT }),
    h("path", { class: "area", d: runs.map(area).join("") }),
    h("path", { class: "line", d: runs.map(line).join("") }));
}

/** A track that is filled between two shares of its length. */
export function bar(from, to, tone = "accent", least = 0) {
  const width = Math.min(Math.max(to - from, least), 1);
  const x = Math.max(Math.min(from, 1 - width), 0);
  return h("svg", { class: `bar ${tone}`, "aria-hidden": "true" },
    h("rect", { class: "track", width: "100%", height: "100%", rx: 3 }),
    h("rect", { x: `${x * 100}%`, width: `${width * 100}%`, height: "100%", rx: 3 }));
}
