-- Check that what idle readers have read is still in Redis. To a blocked XREAD, a stream that was
-- deleted or lost entries looks the same as one with nothing new, so a reader could wait for ever.
-- Each row is one reader. Returns the indexes, from 0, of the readers whose data is gone.

local lost = {}
for i = 1, #ARGV, 4 do
  local id, seed, position, sum = unpack(ARGV, i, i + 3)
  local stored_seed, has_result = unpack(redis.call('HMGET', job_key(id), 'seed', 'retained_until'))
  local is_intact = stored_seed == seed
  if is_intact and has_result then is_intact = redis.call('EXISTS', events_key(id)) == 1 end
  if is_intact and position ~= '0' then
    local entry = redis.call('XRANGE', events_key(id), '0-' .. position, '0-' .. position)[1]
    is_intact = entry and entry[2][2] == sum
  end
  if not is_intact then lost[#lost + 1] = (i - 1) / 4 end
end
return lost
