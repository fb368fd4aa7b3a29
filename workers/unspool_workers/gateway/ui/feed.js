// The deployment's status and models, polled once for all pages, with a short history.

import { get } from "./api.js";
import { CHART_SECONDS } from "./charts.js";
import { poll } from "./poll.js";

export class Feed extends EventTarget {
  samples = []; // each a status, with the time `at` which it came
  models = [];
  error = null;

  constructor(signal) {
    super();
    poll(signal, 1000, () => this.#read(signal), (error) => this.#announce(error));
  }

  get status() {
    return this.samples.at(-1);
  }

  /** Call `listener` now if there is news already, and after each poll. */
  watch(signal, listener) {
    this.addEventListener("change", listener, { signal });
    if (this.status || this.error) listener();
  }

  async #read(signal) {
    const [status, models] = await Promise.all([get("v1/status", signal), get("v1/models", signal)]);
    const at = Date.now() / 1000;
    // One sample older than the chart is kept, so that its line reaches the edge.
    while (this.samples[1]?.at < at - CHART_SECONDS) this.samples.shift();
    this.samples.push({ ...status, at });
    this.models = models.data;
    this.#announce(null);
  }

  #announce(error) {
    this.error = error;
    this.dispatchEvent(new Event("change"));
  }
}
