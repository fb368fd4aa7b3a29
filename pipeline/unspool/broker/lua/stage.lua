-- Make the key into which a large body is then written by a plain command, since a script is slow
-- to take megabytes. `submit` renames the key to the job's. It expires if that never happens.
local staged = unpack(ARGV)

redis.call('HSET', staged, 'state', 'staged')
redis.call('PEXPIRE', staged, 10 * 60 * 1000)
