-- Record that the operator accepts a lossy Redis, for `ttl` milliseconds. KEYS[1] is the record's key.
local ttl = unpack(ARGV)
redis.call('SET', KEYS[1], 1, 'PX', ttl)
