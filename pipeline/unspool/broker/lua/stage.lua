-- Create a temporary hash for a large job body. The client then writes the body with a plain HSET,
-- because a script is slow to receive megabytes. submit.lua renames the hash to the job's key. If
-- that never happens, the hash expires.
local staged = unpack(ARGV)

redis.call('HSET', staged, 'state', 'staged')
redis.call('PEXPIRE', staged, 10 * 60 * 1000)
