-- Store a worker's announcement, which marks it as alive for `ttl` more milliseconds. A `ttl` of 0
-- removes the worker.
local name, announcement, ttl, model = unpack(ARGV)
local workers, due = base .. 'workers', base .. 'workers:due'

local DUE_AFTER = 2000 -- ms; workers announce themselves every second
local LONGEST_STALL = 3600000 -- ms

-- After Redis has stalled, every worker's announcement is overdue. The first worker to get through
-- clears the overdue entries, so it sets a short-lived flag for silence.lua. The flag means that
-- the other workers may be alive and about to announce themselves too.
if redis.call('ZREMRANGEBYSCORE', due, 0, now) > 0 then
  redis.call('SET', base .. 'workers:silence', '', 'PX', DUE_AFTER)
end
redis.call('ZREMRANGEBYSCORE', workers, 0, now)
if ttl == '0' then
  redis.call('ZREM', workers, name)
  redis.call('ZREM', due, name)
  return redis.call('DEL', base .. 'worker:' .. name)
end
redis.call('SET', base .. 'worker:' .. name, announcement, 'PX', ttl)
redis.call('ZADD', workers, now + ttl, name)
if redis.call('PTTL', workers) < tonumber(ttl) then redis.call('PEXPIRE', workers, ttl) end
redis.call('ZADD', due, now + DUE_AFTER, name)
redis.call('PEXPIRE', due, LONGEST_STALL)
if model ~= '' then redis.call('SADD', base .. 'models', model) end
