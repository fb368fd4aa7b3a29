-- List a group's parked deliveries, the first to be parked first, from the index `first` on.
-- Returns {{entry, the time of its parking, count, reason}...}.
local group, first, limit = unpack(ARGV)

local rows, parked = {}, redis.call('ZRANGE', group_key('parked', group), first, first + limit - 1, 'WITHSCORES')
for i = 1, #parked, 2 do
  local entry = parked[i]
  local state, reason = unpack(redis.call('HMGET', group_key('state', group), entry, 'reason ' .. entry))
  rows[#rows + 1] = { entry, parked[i + 1] + 0, state:match('^%d+') + 0, reason }
end
return rows
