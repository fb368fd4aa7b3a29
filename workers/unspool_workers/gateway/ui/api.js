// Calls the gateway's public routes. URLs are relative, so that it may be under a path prefix.

const TIME_LIMIT = 15_000;

/** `status` is 0 if nothing answered. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return this.status === 0 || this.status >= 500;
  }
}

// Session storage belongs to the tab, and ends with it.
export const storedKey = () => sessionStorage.getItem("key");
export const storeKey = (key) => sessionStorage.setItem("key", key);

export const jobPath = (id, end = "") => `v1/jobs/${encodeURIComponent(id)}${end}`;

export const get = (path, signal) => call(path, signal, {});
export const post = (path, body, signal) =>
  call(path, signal, { method: "POST", body: JSON.stringify(body) });

async function call(path, signal, options) {
  const headers = { "content-type": "application/json" };
  if (storedKey()) headers.authorization = `Bearer ${storedKey()}`;
  let response, body;
  try {
    const limited = AbortSignal.any([signal, AbortSignal.timeout(TIME_LIMIT)]);
    response = await fetch(path, { ...options, headers, signal: limited, cache: "no-store" });
    body = await response.json();
  } catch {
    signal.throwIfAborted();
    if (!response || response.ok) throw new ApiError(0, "The gateway does not answer.");
  }
  if (response.ok) return body;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  throw new ApiError(response.status, body?.error?.message ?? `The answer was ${response.status}.`);
}
