-- From now on, give this worker no job on this shard. It learns of that from its next claim.
local name = unpack(ARGV)
redis.call('SET', base .. 'draining:' .. name, '', 'PX', 24 * 3600 * 1000)
