// The first page: models, queues, workers, tenants and groups.

import { bar, sparkline } from "./charts.js";
import { h, patch } from "./dom.js";
import { NONE, count, duration, percent, sum } from "./format.js";
import { linkTo } from "./links.js";
import { isNeglected, warningsOf } from "./warnings.js";
import { badge, card, column, empty, figure, heading, notice, table, tile } from "./widgets.js";

export function showOverview(main, { feed, signal }) {
  const [summary, body] = [h("p", { class: "muted" }), h("div", { class: "stack" }, empty("Loading…"))];
  main.append(h("div", { class: "title" }, heading("Overview"), summary), body);
  feed.watch(signal, () => {
    const { status, models } = feed;
    if (!status) return patch(body, empty("Nothing is known of the deployment yet."));
    patch(summary, status.is_whole ? summaryOf(status) : "This key sees only its own tenant.");
    patch(body,
      h("div", { class: "stack", "data-key": "warnings" },
        warningsOf(status, models).map((text) => notice(text, "warn"))),
      h("div", { class: "tiles", "data-key": "tiles" },
        status.is_whole ? fleetTiles(feed) : tenantTiles(feed)),
      status.is_whole ? [queuesCard(feed), workersCard(status)] : modelsCard(models),
      h("div", { class: "pair", "data-key": "pair" }, tenantsCard(status), groupsCard(status)));
  });
}

const summaryOf = ({ parser_lag, unread_results }) =>
  `Waiting for a parser: ${count(parser_lag.waiting_jobs)} · ` +
  `Records unparsed: ${count(parser_lag.unparsed_records)} · Unread results: ${count(unread_results)}`;

const total = (list, name) => (status) => sum(status[list], (item) => item[name]);
const oldestWait = ({ queues }) => Math.max(0, ...queues.map((queue) => queue.oldest_seconds));
const endedJobs = (tenant) => sum(Object.values(tenant.jobs));
const jobsLink = (text, filters) => h("a", { href: linkTo("jobs", filters) }, text);

function chartTile({ samples, status }, label, valueOf, format = count) {
  const peak = h("small", {}, `1 min peak ${format(Math.max(...samples.map(valueOf)))}`);
  return tile(label, format(valueOf(status)), peak, sparkline(samples, valueOf));
}

const fleetTiles = (feed) => [
  chartTile(feed, "Tokens/s", total("queues", "tokens_per_second")),
  chartTile(feed, "Running", total("queues", "running")),
  chartTile(feed, "Queued", total("queues", "queued")),
  chartTile(feed, "Oldest wait", oldestWait, duration),
];

const tenantTiles = (feed) => [
  chartTile(feed, "Running", total("tenants", "running")),
  chartTile(feed, "Queued", total("tenants", "queued")),
];

/** One row for each model, with its lanes side by side. It has those that nobody has served too. */
function queuesCard({ status, samples, models }) {
  const queuesOf = (model, { queues } = status) => queues.filter((queue) => queue.model === model);
  const rateOf = (model, sample) => sum(queuesOf(model, sample), (queue) => queue.tokens_per_second);
  const queued = (lane) => figure(`Queued ${lane}`, (model) =>
    count(queuesOf(model).find((queue) => queue.lane === lane)?.queued));
  const hits = (model) => {
    const cache = status.caches.find((each) => each.model === model);
    return percent(cache?.cached_tokens / cache?.prompt_tokens);
  };
  const oldest = (model) => duration(oldestWait({ queues: queuesOf(model) }) || null);
  return card("Models and queues", table([
    column("Model", (model) => jobsLink(model, { model })),
    column("State", (model) => liveBadge(models.find(({ id }) => id === model)?.live)),
    queued("interactive"),
    queued("batch"),
    figure("Oldest", oldest),
    figure("Running", (model) => count(sum(queuesOf(model), (queue) => queue.running))),
    figure("Cache hits", hits),
    figure("Tokens/s", (model) => count(rateOf(model))),
    column("Last minute", (model) => sparkline(samples, (sample) => rateOf(model, sample)), "chart"),
  ], [...new Set(status.queues.map(({ model }) => model))], String, "No generator has announced a model."));
}

const liveBadge = (isLive) => (isLive ? badge("live") : badge("no generator", "bad"));

const modelsCard = (models) => card("Models", table([
  column("Model", ({ id }) => jobsLink(id, { model: id })),
  column("State", ({ live }) => liveBadge(live)),
  figure("Context", (model) => count(model.max_model_len)),
], models, ({ id }) => id, "There is no model that this key may use."));

function workersCard({ workers }) {
  const held = (worker) => sum(Object.values(worker.jobs));
  const rate = (worker) => (worker.model ? sum(Object.values(worker.tokens_per_second)) : null);
  return card("Workers", table([
    column("Worker", ({ name, host, pid, release }) =>
      h("code", { title: `Host ${host}, pid ${pid}, release ${release}` }, name)),
    column("Role", (worker) => [worker.role, " ", worker.is_draining && badge("draining")]),
    column("Model", (worker) => worker.model || NONE),
    column("Version", (worker) => worker.model_version || NONE),
    figure("Age", (worker) => duration(worker.age_seconds)),
    figure("KV cache", (worker) => percent(worker.kv_cache_usage)),
    figure("Tokens/s", (worker) => count(rate(worker))),
    figure("Jobs", (worker) => `${count(held(worker))} / ${count(worker.slots)}`),
    column("Slots in use", (worker) => bar(0, held(worker) / (worker.slots || 1)), "chart"),
  ], workers, ({ name }) => name, "No worker is alive."));
}

const tenantsCard = ({ tenants }) => card("Tenants", table([
  column("Tenant", ({ name }) => jobsLink(name, { tenant: name })),
  figure("Queued", (tenant) => count(tenant.queued)),
  figure("Running", (tenant) => count(tenant.running)),
  figure("Ended", (tenant) => count(endedJobs(tenant))),
  figure("Tokens in", (tenant) => count(tenant.prompt_tokens)),
  figure("Tokens out", (tenant) => count(tenant.completion_tokens)),
], tenants, ({ name }) => name, "No job has had a tenant."));

const groupsCard = ({ groups }) => card("Subscriber groups", table([
  column("Group", (group) => [group.group, " ", isNeglected(group) && badge("idle", "warn")]),
  column("Owner", (group) => group.owner ?? NONE),
  figure("Waiting", (group) => count(group.waiting)),
  figure("Pending", (group) => count(group.pending)),
  figure("Parked", (group) => count(group.parked)),
  figure("Missed", (group) => count(group.missed)),
  figure("Oldest", (group) => duration(group.oldest_seconds || null)),
], groups, ({ owner, group }) => `${owner ?? ""}/${group}`, "There are no groups."));
