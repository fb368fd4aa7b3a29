// What an operator should know of a status, in words.

import { count, duration } from "./format.js";

const GROUP_IDLE_SECONDS = 60;

export const isNeglected = (group) =>
  group.kept_bytes > 0 && group.idle_seconds > GROUP_IDLE_SECONDS;

export function warningsOf(status, models) {
  const lacksParser = status.is_whole && !status.workers.some(({ role }) => role === "parser");
  return [
    lacksParser && "No parser is alive, so no job can end.",
    ...models.map(({ id, live }) => !live && `No generator serves ${id}. Its jobs wait.`),
    ...status.closed_lanes.map((lane) => `Redis is too full for new ${lane} jobs.`),
    status.shards_away && `Shards that do not answer: ${status.shards_away}. Their jobs are left out.`,
    status.other_queued && `Jobs that wait for models not listed here: ${count(status.other_queued)}.`,
    status.dead_letters && `Dead letters: ${count(status.dead_letters)}. See “unspool dead”.`,
    ...status.groups.filter(isNeglected).map(({ group, idle_seconds }) =>
      `The group ${group} keeps data, and has had no subscriber for ${duration(idle_seconds)}.`),
  ].filter(Boolean);
}
