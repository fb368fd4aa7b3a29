// The list of jobs, with its filters and pages.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { NONE, duration, moment } from "./format.js";
import { linkTo, notePlace, queryOf } from "./links.js";
import { poll, successiveSignals } from "./poll.js";
import { badge, column, empty, field, figure, heading, notice, table } from "./widgets.js";

const PAGE_SIZE = 25;
const now = () => Date.now() / 1000;

const COLUMNS = [
  column("Job", ({ id }) => h("a", { href: linkTo("job", { id }) }, h("code", {}, id))),
  column("State", (job) => badge(job.state)),
  column("Model", (job) => job.model),
  column("Lane", (job) => job.lane),
  column("Tenant", (job) => job.tenant ?? NONE),
  figure("Submitted", (job) => moment(job.submitted_at)),
  figure("Waited", (job) => duration((job.started_at ?? job.ended_at ?? now()) - job.submitted_at)),
  figure("Ran", (job) => duration(job.started_at && (job.ended_at ?? now()) - job.started_at)),
];

export function showJobs(main, { feed, parameters, signal }) {
  const nextSignal = successiveSignals(signal);
  const [problem, list] = [h("div", { role: "alert" }), h("div", { class: "card" })];
  const pages = h("nav", { class: "actions", "aria-label": "Pages of jobs" });
  const form = filterForm(feed, parameters, signal, () => load());
  main.append(h("div", { class: "title" }, heading("Jobs"), finder()),
    h("div", { class: "stack" }, form, problem, list, pages));
  load(parameters.after);

  function load(after) {
    const [filters, own] = [Object.fromEntries(new FormData(form)), nextSignal()];
    const showPages = (last) => patch(pages,
      after && h("a", { "data-key": "newest", href: linkTo("jobs", filters) }, "← Newest"),
      last && h("a", { "data-key": "older", href: linkTo("jobs", { ...filters, after: last }) }, "Older →"));
    notePlace("jobs", { ...filters, after });
    list.replaceChildren(empty("Loading…"));
    showPages();
    poll(own, 2000, async () => {
      const page = await get(`v1/jobs${queryOf({ ...filters, after, limit: PAGE_SIZE })}`, own);
      patch(problem);
      patch(list, table(COLUMNS, page.data, ({ id }) => id, "No job matches."));
      showPages(page.has_more && page.data.at(-1).id);
    }, (error) => {
      if (error.mayPass) return true; // the page's banner tells of outages
      patch(problem, notice(error.message));
      patch(list, empty("These jobs cannot be listed."));
      return false;
    });
  }
}

function filterForm(feed, given, signal, onchange) {
  const choice = (name, ...values) => h("select", { name }, h("option", { value: "" }, "any"),
    values.map((value) => h("option", { selected: value === given[name] }, value)));
  // These are typed, since jobs may name a model or a tenant that the status does not list.
  const text = (name) =>
    h("input", { name, value: given[name], list: `${name}s`, placeholder: "any", autocomplete: "off" });
  const [models, tenants] = ["models", "tenants"].map((id) => h("datalist", { id }));
  feed.watch(signal, () => {
    patch(models, feed.models.map(({ id }) => h("option", { value: id })));
    patch(tenants, feed.status?.tenants.map(({ name }) => h("option", { value: name })));
  });
  return h("form", { class: "fields filters", "aria-label": "Filters", onchange, onsubmit: () => false },
    field("State", choice("state", "queued", "running", "finished", "failed", "cancelled")),
    field("Lane", choice("lane", "interactive", "batch")),
    field("Model", text("model")), field("Tenant", text("tenant")), models, tenants);
}

function finder() {
  const id = h("input", { required: true, placeholder: "Job id", "aria-label": "Job id" });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = linkTo("job", { id: id.value.trim() });
  }
  return h("form", { class: "actions", role: "search", onsubmit }, id, h("button", {}, "Open"));
}
