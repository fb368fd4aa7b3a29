-- Store a worker's announcement, which marks it as alive for `ttl` more milliseconds. A `ttl` of 0
-- removes the worker.
local name, announcement, ttl, model, pool, version = unpack(ARGV)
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
if model == '' then return end
redis.call('SADD', base .. 'models', model)
redis.call('HSET', base .. 'last_generators', model, announcement)

-- Jobs that wait for another version fail once only other versions have served for VERSION_WAIT.
-- A version's `absent` key holds the time since which that has been so. Its own generators delete
-- the key, and it expires while no generator at all is alive.
local VERSION_WAIT = 30000 -- ms
local FAILED_AT_ONCE = 500
pool = base .. pool
redis.call('DEL', pool .. ':absent' .. version_tag(version))
for tag, needed in pairs(as_table(redis.call('HGETALL', pool .. ':pinned'))) do
  if needed ~= version then
    local since = redis.call('GET', pool .. ':absent' .. tag) or now
    redis.call('SET', pool .. ':absent' .. tag, since, 'PX', 2 * DUE_AFTER)
    if now - since >= VERSION_WAIT then
      local message = string.format(
        'The job was begun on the version %s of its model, and only others, such as %s, have served '
          .. 'for %d s. Submit it again, or set `allow_model_change`.',
        needed, version, VERSION_WAIT / 1000)
      for _, id in ipairs(redis.call('SPOP', pool .. ':pinned' .. tag, FAILED_AT_ONCE)) do
        close(id, 'failed', 'model_changed', message)
      end
      if redis.call('EXISTS', pool .. ':pinned' .. tag) == 0 then
        redis.call('HDEL', pool .. ':pinned', tag)
      end
    end
  end
end
