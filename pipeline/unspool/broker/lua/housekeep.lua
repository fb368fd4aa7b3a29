-- Fail the jobs that are past a timeout, remove expired jobs and deliveries, and go on with
-- a group's unfinished task. One call does a limited amount of work, and returns 1 if it should
-- be called again at once.

local AT_ONCE = 200

local function fail_overdue(set, message)
  local overdue = redis.call('ZRANGEBYSCORE', set, 0, now, 'LIMIT', 0, AT_ONCE)
  for _, id in ipairs(overdue) do
    redis.call('ZREM', set, id)
    pcall(close, id, 'failed', 'timeout', message)
  end
  return #overdue == AT_ONCE
end

-- Any name can be a tenant's, so the counters of those that are no longer used must go.
local function forget_idle_tenants()
  local IDLE_FOR = 30 * 24 * 3600 * 1000 -- ms
  local seen = base .. 'tenants_seen'
  for _, tenant in ipairs(redis.call('ZRANGEBYSCORE', seen, 0, now - IDLE_FOR, 'LIMIT', 0, AT_ONCE)) do
    redis.call('ZREM', seen, tenant)
    for _, counter in ipairs(TENANT_COUNTERS) do
      redis.call('HDEL', base .. 'tenant_counters', counter .. '|' .. tenant)
    end
  end
end

forget_idle_tenants()
local busy_group = redis.call('HRANDFIELD', GROUP_TASKS)
local has_more = {
  fail_overdue(base .. 'timeouts', 'The job did not end within its `timeout`.'),
  fail_overdue(base .. 'queue_timeouts', 'No generator took the job within its `queue_timeout`.'),
  miss_overdue_deliveries(),
  remove_expired_jobs(),
  busy_group and continue_task(busy_group),
}
redis.call('ZREMRANGEBYSCORE', base .. 'dead', 0, now)
for _, is_unfinished in ipairs(has_more) do
  if is_unfinished then return 1 end
end
return 0
