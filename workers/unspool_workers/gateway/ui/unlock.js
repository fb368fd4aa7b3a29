// Asks for the gateway's key.

import { h } from "./dom.js";
import { field, heading, notice } from "./widgets.js";

export function askForKey(main, wasRefused, onKey) {
  // A header cannot carry just any character, and no key has others than these.
  const key = h("input", {
    id: "key", type: "password", required: true, autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*", title: "ASCII characters, without spaces",
  });
  function onsubmit(event) {
    event.preventDefault();
    onKey(key.value.trim());
  }
  main.replaceChildren(h("form", { class: "card padded stack unlock", onsubmit },
    heading("This gateway needs a key"),
    h("p", { class: "muted" }, "It is kept only for this tab. You will see what the key reaches."),
    wasRefused && h("div", { role: "alert" }, notice("The gateway refused that key.")),
    field("API key", key),
    h("button", { class: "primary" }, "Open the dashboard")));
  key.focus();
}
