// The pieces that several pages share.

import { h } from "./dom.js";

const TONES = new Map(Object.entries({
  finished: "good", live: "good", running: "busy", failed: "bad", lost: "bad",
  queued: "warn", draining: "warn", preempted: "warn", stopped: "warn", handed_back: "warn",
}));

export const toneOf = (state) => TONES.get(state) ?? "plain";

export const badge = (state, tone = toneOf(state)) =>
  h("span", { class: `badge ${tone}` }, state.replaceAll("_", " "));

export const notice = (text, tone = "bad") => h("p", { class: `notice ${tone}` }, text);

export const empty = (text) => h("p", { class: "empty" }, text);

export const heading = (...text) => h("h1", { tabindex: -1 }, text);

export const field = (label, control) => h("label", {}, h("span", {}, label), control);

export const card = (title, ...content) =>
  h("section", { class: "card", "data-key": title }, h("h2", {}, title), content);

export const tile = (label, value, ...more) =>
  h("div", { class: "card tile", "data-key": label }, h("h2", {}, label), h("strong", {}, value), more);

export const column = (title, cell, kind) => ({ title, cell, kind });
export const figure = (title, cell) => column(title, cell, "figure");

export function table(columns, rows, keyOf, ifEmpty) {
  if (!rows.length) return empty(ifEmpty);
  const titles = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const line = (row, index) => h("tr", { "data-key": keyOf(row, index) },
    columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row, index))));
  return h("div", { class: "scrolls" },
    h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows.map(line))));
}
