// The playground's form, and the job that it describes. The tab keeps what was typed.

import { h, patch } from "./dom.js";
import { field } from "./widgets.js";

const EXAMPLE_TOOLS = [{
  type: "function",
  function: {
    name: "high_tide",
    description: "Give the time of the next high tide at a port.",
    parameters: { type: "object", properties: { port: { type: "string" } }, required: ["port"] },
  },
}];
const EXAMPLE_PROMPT = "When is the next high tide in Brest?";
// The echo engine says its prompt again, so its example is a whole reply.
const EXAMPLE_ECHO =
  "<think>The tide changes from day to day, so I should look it up and not guess.</think>" +
  "I will look that up. Reload this page meanwhile: nothing goes missing, and nothing is said twice." +
  '<tool_call>{"name": "high_tide", "arguments": {"port": "Brest"}}</tool_call>';

export function composer(feed, signal, onSubmit, ...buttons) {
  const draft = JSON.parse(sessionStorage.getItem("draft") ?? "{}");
  const area = (name, more) => h("textarea", { name, ...more }, draft[name]);
  const number = (name, more) =>
    h("input", { name, type: "number", value: draft[name], placeholder: "default", ...more });
  const model = h("select", { name: "model", required: true });
  const more = h("details", { open: Boolean(draft.system || draft.tools) },
    h("summary", {}, "System prompt and tools"),
    h("div", { class: "stack" },
      field("System prompt", area("system", { rows: 2 })),
      field("Tools, as a JSON list", area("tools", { rows: 5, class: "code", spellcheck: "false" }))));
  const form = h("form", { class: "card padded stack", oninput: save, onsubmit, onkeydown },
    field("Model", model),
    field("Prompt", area("prompt", { rows: 7, required: true })),
    h("div", { class: "fields" },
      field("Temperature", number("temperature", { min: 0, step: "any" })),
      field("Token limit", number("max_tokens", { min: 1 }))),
    h("div", { class: "actions" },
      h("button", { class: "primary", "aria-keyshortcuts": "Control+Enter" }, "Send"), buttons,
      h("button", { type: "button", onclick: fillExample }, "Example"),
      h("small", {}, "Ctrl+Enter sends")),
    more);

  feed.watch(signal, () => {
    const chosen = model.value || draft.model;
    patch(model, feed.models.map(({ id, live }) =>
      h("option", { value: id, "data-key": id }, live ? id : `${id} (no generator)`)));
    if (model.value !== chosen && feed.models.some(({ id }) => id === chosen)) model.value = chosen;
  });

  function save() {
    sessionStorage.setItem("draft", JSON.stringify(Object.fromEntries(new FormData(form))));
  }

  function onsubmit(event) {
    event.preventDefault();
    save();
    onSubmit(Object.fromEntries(new FormData(form)));
  }

  function onkeydown(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  }

  function fillExample() {
    form.elements.prompt.value = model.value === "echo" ? EXAMPLE_ECHO : EXAMPLE_PROMPT;
    form.elements.tools.value = JSON.stringify(EXAMPLE_TOOLS, null, 2);
    form.elements.tools.setSelectionRange(0, 0);
    more.open = true;
    save();
  }

  return form;
}

/** The gateway checks the job. This throws only if the tools are not JSON. */
export function jobOf({ model, system, prompt, tools, temperature, max_tokens }) {
  const job = { model, messages: [{ role: "user", content: prompt }] };
  if (system) job.messages.unshift({ role: "system", content: system });
  if (temperature) job.temperature = Number(temperature);
  if (max_tokens) job.max_tokens = Number(max_tokens);
  try {
    if (tools.trim()) job.tools = JSON.parse(tools);
  } catch (error) {
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  return job;
}
