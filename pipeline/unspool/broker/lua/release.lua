-- Hand jobs back, to be queued again. `crash_reason` is set if the worker crashed, which one of the
-- jobs may have caused. With a `delay`, in ms, they are queued only after that time.
local role, crash_reason, delay = unpack(ARGV, 1, 3)
crash_reason, delay = crash_reason ~= '' and crash_reason, tonumber(delay)

return for_each_job(4, 3, function(id, fence, cause)
  if not holds(role, id, fence) then return false end
  if delay == 0 then return requeue(role, id, crash_reason, cause) end
  -- To delay the job, leave it a lease that has no fence. When that lease expires, claim.lua queues
  -- the job again, and does not count it as a crash.
  local job = job_of(id)
  leave_pool(role, job)
  if role == 'generator' then
    set_state(job, 'queued')
    redis.call('HINCRBY', job_key(id), 'attempts', -1)
    redis.call('HDEL', job_key(id), 'taken')
  end
  redis.call('ZADD', pool_of(role, job) .. ':leases', now + delay, id)
end)
