-- Fail the jobs that are past a timeout, and remove what expired jobs have left. One call does a
-- limited amount of work, and returns 1 if it should be called again at once.

local function fail_overdue(set, message)
  local overdue = redis.call('ZRANGEBYSCORE', set, 0, now, 'LIMIT', 0, 200)
  for _, id in ipairs(overdue) do
    redis.call('ZREM', set, id)
    pcall(close, id, 'failed', 'timeout', message)
  end
  return #overdue == 200
end

local has_more = {
  fail_overdue(base .. 'timeouts', 'The job did not end within its `timeout`.'),
  fail_overdue(base .. 'queue_timeouts', 'No generator took the job within its `queue_timeout`.'),
  drop_expired_references(),
  forget_expired_jobs(),
}
redis.call('ZREMRANGEBYSCORE', base .. 'dead', 0, now)
return (has_more[1] or has_more[2] or has_more[3] or has_more[4]) and 1 or 0
