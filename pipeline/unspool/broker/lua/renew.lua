-- Extend a worker's leases, even expired ones if their jobs have not been queued again yet. Returns
-- {now, indexes of the rows whose claims are lost}.
local role, pool, lease = unpack(ARGV, 1, 3)
local leases, deadline = base .. pool .. ':leases', now + lease

local IDLE_AFTER = 1000 -- ms without a generator. A takeover is usually quicker than that.
local IDLE_RECHECK = 600000 -- ms after which a parser looks at an idle job again

-- Whether a parser has parsed all that there is, of a job that no generator is working on.
local function is_idle(id, written)
  if redis.call('XLEN', tokens_key(id)) > written then return false end
  local its_pool, fence, left_at =
    unpack(redis.call('HMGET', job_key(id), 'pool', 'generator_fence', 'generator_left_at'))
  local held_until = fence and redis.call('ZSCORE', base .. its_pool .. ':leases', id) or left_at
  return now - (held_until or 0) > IDLE_AFTER
end

local lost = for_each_job(4, 3, function(id, fence, written)
  if may_write(role, id, fence, written + 1) == false then return false end
  if role == 'generator' then
    resume_parsing(id) -- in case the lease had expired
  elseif is_idle(id, written + 0) then
    -- Free the parser's slot. Otherwise the jobs of a model whose generators are gone could fill
    -- every parser, and stop all other models. `resume_parsing` queues the job again.
    redis.call('HDEL', job_key(id), 'parser_fence', 'parser_lost')
    redis.call('HSET', job_key(id), 'parser_idle', 1)
    redis.call('ZADD', leases, now + IDLE_RECHECK, id)
    return false
  end
  redis.call('ZADD', leases, deadline, id)
end)
return { now, lost }
