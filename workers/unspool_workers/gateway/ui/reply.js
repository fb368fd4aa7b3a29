// Shows a model's reasoning, content and calls. Its text is only ever added to text nodes.

import { h } from "./dom.js";
import { badge } from "./widgets.js";

export class Reply {
  #parts = h("div", { class: "parts" });
  #texts = new Map(); // by "reasoning", "content", or a call's index
  #marks = new Map(); // those of calls that are not whole yet, by index

  constructor(parent) {
    parent.replaceChildren(this.#parts);
  }

  add(event) {
    switch (event.type) {
      case "reasoning":
      case "content":
        if (!this.#texts.has(event.type)) this.#begin(event.type, event.type, "p", event.type);
        return this.#texts.get(event.type).appendData(event.text);
      case "tool_call_start": {
        const mark = badge("incomplete", "warn");
        this.#marks.set(event.index, mark);
        return this.#begin(event.index, "call", "pre", "call ", h("code", {}, event.name), " ", mark);
      }
      case "tool_call_arguments":
        return this.#texts.get(event.index).appendData(event.text);
      case "tool_call_end":
        return this.#marks.get(event.index).remove();
    }
  }

  showResult(result) {
    this.clear();
    for (const type of ["reasoning", "content"]) {
      if (result[type]) this.add({ type, text: result[type] });
    }
    result.tool_calls.forEach((call, index) => {
      this.add({ type: "tool_call_start", index, name: call.name });
      this.add({ type: "tool_call_arguments", index, text: call.arguments });
      if (call.complete) this.add({ type: "tool_call_end", index });
    });
    if (!this.#texts.size) this.#parts.append(h("p", { class: "muted" }, "The model wrote nothing."));
  }

  clear() {
    this.#parts.replaceChildren();
    this.#texts.clear();
    this.#marks.clear();
  }

  #begin(key, kind, tag, ...title) {
    const text = new Text();
    this.#texts.set(key, text);
    this.#parts.append(h("div", { class: `part ${kind}` }, h("h3", {}, title), h(tag, {}, text)));
  }
}
