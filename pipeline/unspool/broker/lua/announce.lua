-- Say that a worker lives for `ttl` more milliseconds; 0 says that it has left.
local name, announcement, ttl, model = unpack(ARGV)
local workers = base .. 'workers'

redis.call('ZREMRANGEBYSCORE', workers, 0, now)
if ttl == '0' then
  redis.call('ZREM', workers, name)
  return redis.call('DEL', base .. 'worker:' .. name)
end
redis.call('SET', base .. 'worker:' .. name, announcement, 'PX', ttl)
redis.call('ZADD', workers, now + ttl, name)
if redis.call('PTTL', workers) < tonumber(ttl) then redis.call('PEXPIRE', workers, ttl) end
if model ~= '' then redis.call('SADD', base .. 'models', model) end
