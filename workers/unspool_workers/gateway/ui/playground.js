// Sends one job and shows it as it streams. Its id is in the address, so a reload carries on.

import { jobPath, post } from "./api.js";
import { composer, jobOf } from "./composer.js";
import { h, patch } from "./dom.js";
import { follow } from "./follow.js";
import { count } from "./format.js";
import { linkTo, notePlace } from "./links.js";
import { successiveSignals } from "./poll.js";
import { Reply } from "./reply.js";
import { badge, card, empty, heading, notice } from "./widgets.js";

export function showPlayground(main, { feed, parameters, signal }) {
  const nextSignal = successiveSignals(signal);
  const [problem, state] = [h("div", { role: "alert" }), h("span", { id: "state", role: "status" })];
  const [details, link] = [h("small"), h("span")];
  const output = h("div", {}, empty("Reasoning, content and calls stream in here."));
  const stop = h("button", { type: "button", id: "stop", disabled: true, onclick: cancel }, "Stop");
  const form = composer(feed, signal, send, stop);
  const showError = (error) => patch(problem, notice(error.message));
  let jobId, isSending;
  main.append(h("div", { class: "title" }, heading("Playground")),
    h("div", { class: "stack" }, problem, h("div", { class: "pair playground" },
      form, card("Reply", h("div", { class: "actions corner" }, details, state, link), output))));
  if (parameters.job) show(parameters.job);

  async function send(values) {
    if (isSending) return;
    isSending = true;
    try {
      const { id } = await post("v1/jobs", jobOf(values), signal);
      notePlace("playground", { job: id });
      show(id);
    } catch (error) {
      showError(error);
    } finally {
      isSending = false;
    }
  }

  async function show(id) {
    const own = nextSignal();
    jobId = id;
    stop.disabled = false;
    for (const part of [problem, details, state]) patch(part);
    patch(link, h("a", { href: linkTo("job", { id }) }, "Timeline"));
    try {
      const last = await follow(id, new Reply(output), (now) => patch(state, badge(now)), own);
      patch(state, badge(last.type));
      if (last.type === "failed") showError(last);
      if (last.type === "finished") {
        patch(details, `${count(last.usage?.completion_tokens)} tokens · ${last.finish_reason}`);
      }
    } catch (error) {
      if (own.aborted) return;
      patch(state);
      showError(error);
    }
    if (document.activeElement === stop) form.elements.prompt.focus();
    stop.disabled = true;
  }

  function cancel() {
    post(jobPath(jobId, "/cancel"), { reason: "Stopped in the playground." }, signal).catch(showError);
  }
}
