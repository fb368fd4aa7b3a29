-- Mark a result as done for one subscriber group.
local group, reference = unpack(ARGV)
redis.call('XACK', base .. 'results', group, reference)
