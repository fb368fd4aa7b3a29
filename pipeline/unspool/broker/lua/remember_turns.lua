-- Record that `worker` has the prompts of some turns in its cache. Each row is one hash.
local worker, ttl = unpack(ARGV, 1, 2)
for i = 3, #ARGV do redis.call('SET', base .. 'turn:' .. ARGV[i], worker, 'PX', ttl) end
