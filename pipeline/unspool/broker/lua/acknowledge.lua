-- Settle what a group was given: 'ack' a reference, 'return' one for the rest of the group to take
-- at once, or 'accept' that so many results were missed.
local group, action = unpack(ARGV, 1, 2)
local A_YEAR = 365 * 24 * 3600 * 1000

if action == 'accept' then
  -- If more were missed meanwhile, the group is told of them all again.
  if redis.call('HGET', feed .. ':missed', group) == ARGV[3] then forget_missed(group) end
  return
end
for i = 3, #ARGV do
  if action == 'ack' then
    redis.call('XACK', feed, group, ARGV[i])
  else
    redis.pcall('XCLAIM', feed, group, 'any', 0, ARGV[i], 'IDLE', A_YEAR, 'JUSTID')
  end
end
