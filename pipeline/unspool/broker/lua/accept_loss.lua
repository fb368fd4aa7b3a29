-- Record, for `ttl` milliseconds, that the operator accepts a Redis that can lose jobs. KEYS[1] is
-- the record's key.
local ttl = unpack(ARGV)
redis.call('SET', KEYS[1], 1, 'PX', ttl)
