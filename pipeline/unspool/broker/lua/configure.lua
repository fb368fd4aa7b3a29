-- Store one setting. This is a script because a full Redis would refuse a plain HSET.
local name, value = unpack(ARGV)
redis.call('HSET', base .. 'config', name, value)
