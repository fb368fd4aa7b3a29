-- Clear a group's record of missed results, once a subscriber has been told of `count` of them.
-- If more were missed in the meantime, the record stays, and the group is told of them all again.
local group, count = unpack(ARGV)
if redis.call('HGET', feed .. ':missed', group) == count then forget_missed(group) end
