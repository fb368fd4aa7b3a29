// One job's page. It only inspects the job, so an unread result stays unread.

import { get, jobPath, post } from "./api.js";
import { bar } from "./charts.js";
import { h, patch } from "./dom.js";
import { NONE, count, duration, moment } from "./format.js";
import { poll } from "./poll.js";
import { Reply } from "./reply.js";
import { badge, card, column, empty, figure, heading, notice, table, tile, toneOf } from "./widgets.js";

export function showJob(main, { parameters: { id = "" }, signal }) {
  const title = heading("Job ", h("code", {}, id));
  const [problem, refusal] = [h("div", { role: "alert" }), h("div", { role: "alert" })];
  const [state, story, output] = [h("span", { role: "status" }), h("div", { class: "stack" }), h("div")];
  const texts = h("div", { class: "pair" });
  const cancel = h("button", { hidden: true, onclick: cancelJob }, "Cancel job");
  main.append(h("div", { class: "title" }, h("div", { class: "actions" }, title, state), cancel),
    h("div", { class: "stack" }, problem, refusal, story, texts));

  poll(signal, 1000, async () => {
    const job = await get(jobPath(id, "/inspect"), signal);
    if (job.ended_at && document.activeElement === cancel) title.focus();
    cancel.hidden = Boolean(job.ended_at);
    patch(problem);
    patch(state, badge(job.state));
    patch(story, causeOf(job.result), tiles(job), timeline(job));
    if (!texts.firstChild) texts.append(requestCard(job.request), card("Reply", output));
    if (!job.result) return patch(output, empty("It shows here once the job has ended."));
    new Reply(output).showResult(job.result);
    return false;
  }, (error) => {
    patch(problem, notice(error.message));
    return error.mayPass;
  });

  async function cancelJob() {
    if (!confirm(`Cancel ${id}? What it has produced is kept.`)) return;
    try {
      await post(jobPath(id, "/cancel"), { reason: "Cancelled in the dashboard." }, signal);
      patch(refusal);
    } catch (error) {
      patch(refusal, notice(error.message));
    }
  }
}

function causeOf(result) {
  if (result?.error) return notice(`${result.error.code}: ${result.error.message}`);
  return result?.cancel_reason ? notice(result.cancel_reason, "plain") : null;
}

function tiles({ submitted_at, first_token_at, ended_at, waited, result }) {
  const after = (time) => duration(time && time - submitted_at);
  const note = (text) => text && h("small", {}, text);
  const usage = result?.usage;
  return h("div", { class: "tiles", "data-key": "tiles" },
    tile("Waited", duration(waited), note(`from ${moment(submitted_at)}`)),
    tile("First token after", after(first_token_at)),
    tile("Ended after", after(ended_at), note(result?.finish_reason)),
    tile("Tokens out", count(usage?.completion_tokens),
      note(usage && `${count(usage.prompt_tokens)} in, ${count(usage.cached_tokens)} cached`)));
}

function timeline({ submitted_at, ended_at, waited, attempts }) {
  // This machine's clock may be behind Redis's.
  const known = attempts.map((attempt) => attempt.ended_at ?? attempt.started_at);
  const end = ended_at ?? Math.max(Date.now() / 1000, submitted_at + waited, ...known);
  const share = (time) => (time - submitted_at) / (end - submitted_at || 1);
  const wait = { started_at: submitted_at, ended_at: submitted_at + waited, end: "queued" };
  const stateOf = (step) => step.end ?? "running";
  return card("Timeline", table([
    column("Generator", ({ generator }) => (generator ? h("code", {}, generator) : NONE)),
    column("Outcome", (step) => [badge(stateOf(step)), " ", h("small", {}, step.detail)]),
    figure("Began", (step) => `+${duration(step.started_at - submitted_at)}`),
    figure("Took", (step) => duration((step.ended_at ?? end) - step.started_at)),
    figure("Tokens", (step) => count(step.tokens)),
    column(`From submission to +${duration(end - submitted_at)}`, (step) =>
      bar(share(step.started_at), share(step.ended_at ?? end), toneOf(stateOf(step)), 0.01), "span"),
  ], [wait, ...attempts], (_, index) => index));
}

function requestCard(request) {
  const { model, lane = "interactive", tenant, messages, prompt } = request;
  const turns = messages?.length ? messages : [{ role: "prompt", content: String(prompt ?? "") }];
  const textOf = (content) => (Array.isArray(content)
    ? content.map((part) => part.text ?? `[${part.type}]`).join("\n")
    : content);
  const turn = ({ role, content, tool_calls = [] }) => h("div", { class: "part" },
    h("h3", {}, role), h("p", {}, textOf(content)),
    tool_calls.map((call) => h("pre", {}, JSON.stringify(call.function))));
  return card("Request", h("div", { class: "parts" },
    h("p", { class: "muted" }, `Model ${model} · lane ${lane} · tenant ${tenant ?? NONE}`),
    turns.map(turn),
    h("details", {}, h("summary", {}, "As JSON"), h("pre", {}, JSON.stringify(request, null, 2)))));
}
