-- Add to a list of questions or of answers. See store/questions.py.
local list, item, ttl = unpack(ARGV)

local MAX_LENGTH = 10000 -- in case questions keep coming while no generator takes them

redis.call('RPUSH', list, item)
redis.call('LTRIM', list, -MAX_LENGTH, -1)
redis.call('PEXPIRE', list, ttl)
