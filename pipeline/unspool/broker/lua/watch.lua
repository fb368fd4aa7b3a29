-- Register a watcher for `lease` ms, renew that, or with a lease of 0 remove it. `filter` is JSON,
-- and has the watcher's `token`. See `feed_watchers` in lib/feed.lua.
local filter, lease, is_new = unpack(ARGV)
local watchers, stream = base .. 'watchers', base .. 'watch:' .. cjson.decode(filter).token

redis.call('ZREMRANGEBYSCORE', watchers, 0, now)
if is_new == '1' and redis.call('EXISTS', stream) == 0 then
  redis.call('XADD', stream, 'MAXLEN', 0, '*', 'empty', '')
end
-- A stream that has expired is not made again, or the watcher would miss entries without an error.
if redis.call('PEXPIREAT', stream, now + lease) == 0 or lease == '0' then
  redis.call('ZREM', watchers, filter)
  return
end
redis.call('ZADD', watchers, now + lease, filter)
redis.call('PEXPIRE', watchers, lease)
