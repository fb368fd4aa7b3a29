// Shows the page that the address names, for as long as the gateway accepts the key.

import { storeKey, storedKey } from "./api.js";
import { patch } from "./dom.js";
import { Feed } from "./feed.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { currentPlace } from "./links.js";
import { showOverview } from "./overview.js";
import { showPlayground } from "./playground.js";
import { successiveSignals } from "./poll.js";
import { askForKey } from "./unlock.js";
import { badge, notice } from "./widgets.js";

const OVERVIEW = { show: showOverview, tab: "#overview" };
const PAGES = new Map([
  ["jobs", { show: showJobs, tab: "#jobs" }],
  ["job", { show: showJob, tab: "#jobs" }],
  ["playground", { show: showPlayground, tab: "#playground" }],
]);

const [main, connection, outage, forget] =
  ["main", "#connection", "#outage", "#forget"].map((name) => document.querySelector(name));
// All that was fetched with one key hangs on one signal, so none of it shows under the next.
const nextKeySignal = successiveSignals();

function start() {
  const signal = nextKeySignal();
  const [feed, nextPageSignal] = [new Feed(signal), successiveSignals(signal)];
  forget.hidden = !storedKey();
  feed.watch(signal, () => showConnection(feed));
  addEventListener("hashchange", () => showPage(feed, nextPageSignal()).focus(), { signal });
  return showPage(feed, nextPageSignal());
}

/** Returns the page's heading. */
function showPage(feed, signal) {
  const { page, parameters } = currentPlace();
  const { show, tab } = PAGES.get(page) ?? OVERVIEW;
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === tab ? "page" : null;
  }
  main.replaceChildren();
  show(main, { feed, parameters, signal });
  const heading = main.querySelector("h1");
  document.title = `${heading.textContent} · unspool`;
  return heading;
}

function showConnection({ error, status }) {
  patch(connection, error ? badge("offline", "bad") : badge("live"));
  patch(outage, error && notice(`${error.message}${status ? " The figures below are not current." : ""}`));
}

function lock(wasRefused) {
  nextKeySignal();
  sessionStorage.clear();
  forget.hidden = true;
  document.title = "unspool";
  patch(connection);
  patch(outage);
  askForKey(main, wasRefused, (key) => {
    storeKey(key);
    start().focus();
  });
}

addEventListener("unauthorized", () => lock(Boolean(storedKey())));
forget.onclick = () => {
  sessionStorage.clear();
  start();
};
start();
