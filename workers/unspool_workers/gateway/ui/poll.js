// Repeats work while the tab is visible.

/** Run `step` until it returns false or `signal` aborts. Steps never overlap, however slow. */
export async function poll(signal, interval, step, onError) {
  while (!signal.aborted) {
    if (document.hidden) {
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
      continue;
    }
    try {
      if ((await step()) === false) return;
    } catch (error) {
      if (!signal.aborted && onError(error) === false) return;
    }
    await sleep(interval);
  }
}

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** Returns a function whose every call gives a new signal, and aborts the one before. */
export function successiveSignals(parent) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return parent ? AbortSignal.any([parent, controller.signal]) : controller.signal;
  };
}
