-- Settle what a group was given: 'ack' a reference, 'return' one for the rest of the group to take
-- at once, or 'accept' that results were missed.
local group, action = unpack(ARGV, 1, 2)
local A_YEAR = 365 * 24 * 3600 * 1000

if action == 'accept' then redis.call('HDEL', feed .. ':missed', group) end
for i = 3, #ARGV do
  if action == 'ack' then
    redis.call('XACK', feed, group, ARGV[i])
  else
    redis.pcall('XCLAIM', feed, group, 'any', 0, ARGV[i], 'IDLE', A_YEAR, 'JUSTID')
  end
end
