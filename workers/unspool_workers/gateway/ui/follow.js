// Follows one job's events to its end, through any outage.

import { get, jobPath } from "./api.js";
import { sleep } from "./poll.js";

const LAST_EVENTS = new Set(["finished", "failed", "cancelled"]);
const RETRY_AFTER = 500;

/**
 * Write the job into `reply`, and return its last event. `onState` hears of each change on the way.
 *
 * An EventSource reconnects by itself, but gives up on a proxy's 502 and never says why. So each
 * try is a new one, which goes on from the last cursor once the job's own route has answered.
 */
export async function follow(id, reply, onState, signal) {
  let after = "";
  for (;;) {
    try {
      const { status, result, events_url } = await get(jobPath(id), signal);
      if (result) { // which can outlast the events
        reply.showResult(result);
        return { ...result.error, type: status, finish_reason: result.finish_reason, usage: result.usage };
      }
      onState(status);
      const url = `.${events_url}&after=${encodeURIComponent(after)}`;
      const last = await readEvents(url, signal, (event, cursor) => {
        after = cursor;
        if (event.type === "started") onState("running");
        reply.add(event);
      });
      if (LAST_EVENTS.has(last?.type)) return last;
      if (last?.error?.code === "stream_lost") {
        after = "";
        reply.clear();
      }
    } catch (error) {
      if (!error.mayPass) throw error;
    }
    signal.throwIfAborted();
    onState("reconnecting");
    await sleep(RETRY_AFTER);
  }
}

/** Gives the job's last event, or the gateway's error, or nothing if the connection broke. */
function readEvents(url, signal, onEvent) {
  return new Promise((resolve) => {
    const source = new EventSource(url);
    function end({ data }) {
      source.close();
      signal.removeEventListener("abort", end);
      resolve(data && JSON.parse(data));
    }
    signal.addEventListener("abort", end);
    source.onerror = end;
    source.onmessage = (message) => {
      const event = JSON.parse(message.data);
      onEvent(event, message.lastEventId);
      if (LAST_EVENTS.has(event.type)) end(message);
    };
  });
}
