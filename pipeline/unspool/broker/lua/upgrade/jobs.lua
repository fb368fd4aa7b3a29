-- Upgrade jobs from format 1. Each row is a job's id. Every job of format 2 has a `tenant` field,
-- so one that has it is left alone, and this is safe to repeat even while new workers run.

local function upgrade(id)
  local key = job_key(id)
  if redis.call('EXISTS', key) == 0 or redis.call('HEXISTS', key, 'tenant') == 1 then return end
  redis.call('HSET', key, 'tenant', '', 'priority', 0, 'size', 0)
  for _, role in ipairs({ 'generator', 'parser' }) do
    local was_suspect, strikes = unpack(redis.call('HMGET', key, role .. '_suspect', role .. '_strikes'))
    if was_suspect then redis.call('HSET', key, role .. '_deaths', (strikes or 0) + 1) end
    redis.call('HDEL', key, role .. '_suspect', role .. '_strikes')
  end

  local job = job_of(id)
  local state, attempts, reference = unpack(redis.call('HMGET', key, 'state', 'attempts', 'reference'))
  set_state(job, state)
  if reference then -- the job has a result
    -- Format 1 did not record reading, so its results keep the expiry that they were given.
    retain(job, stamp_of(reference), redis.call('PEXPIRETIME', key), true)
    return redis.call('HDEL', key, 'reference')
  end

  -- The old workers are gone, so their jobs need not wait for their leases. Removing their fences
  -- also keeps out one that was only frozen.
  local function kind(role, usual)
    local deaths = tonumber(redis.call('HGET', key, role .. '_deaths') or 0)
    return deaths >= SUSPECT_DEATHS and 'suspect' or usual
  end
  if not job.ended then
    redis.call('ZREM', job.pool .. ':suspects', id)
    leave_pool('generator', job)
    enqueue('generator', job, kind('generator', attempts == '0' and 'new' or 'interrupted'))
  end
  if redis.call('XLEN', tokens_key(id)) > 0 then
    leave_pool('parser', job)
    enqueue('parser', job, kind('parser', 'interrupted'))
  end
end

for _, id in ipairs(ARGV) do upgrade(id) end
