-- Hand jobs back. `crash_reason` is set if they may be to blame; `delay` keeps them from the queue a while.
local role, crash_reason, delay = unpack(ARGV, 1, 3)
crash_reason, delay = crash_reason ~= '' and crash_reason, tonumber(delay)

return for_each_job(4, 2, function(id, fence)
  if not holds(role, id, fence) then return false end
  if delay == 0 then return give_up(role, id, crash_reason) end
  -- A lease without a fence: whoever reaps it queues the job, with no blame.
  redis.call('HDEL', job_key(id), role .. '_fence')
  if role == 'generator' then
    redis.call('HSET', job_key(id), 'state', 'queued')
    redis.call('HINCRBY', job_key(id), 'attempts', -1)
  end
  redis.call('ZADD', pool_of(role, id) .. ':leases', now + delay, id)
end)
