-- Deliver parked entries again, as if they were new. Each row is one.
local group = unpack(ARGV, 1, 1)

for i = 2, #ARGV do
  local entry = ARGV[i]
  if redis.call('ZSCORE', group_key('parked', group), entry) then
    unlist(group, entry)
    redis.call('ZADD', group_key('waiting', group), now_us + i, entry)
    redis.call('ZADD', DELIVERIES, now, entry .. ' ' .. group)
    local key = hash_of(entry)
    if key then update_ttl(key) end
    wake_group(group)
  end
end
