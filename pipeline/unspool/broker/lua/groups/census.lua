-- Describe the groups of one owner, or with '*' those of all. Changes nothing. Returns a row for
-- each: see `GroupCensus` in store/group_scripts.py.
local owner = unpack(ARGV)

local rows = {}
for i, group in ipairs(owner == '*' and redis.call('HKEYS', GROUPS) or redis.call('SMEMBERS', owned_groups_key(owner))) do
  local waiting, pending = group_key('waiting', group), group_key('pending', group)
  local lapsed = redis.call('ZCOUNT', pending, 0, now) -- nobody holds these, so they count as waiting
  local oldest = redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES')[2] or now_us
  local lapsed_at = redis.call('ZRANGE', pending, 0, 0, 'WITHSCORES')[2] or now
  local missed, seen = unpack(redis.call('HMGET', group_key('figures', group), 'missed', 'seen'))
  rows[i] = {
    group,
    redis.call('HGET', GROUPS, group),
    redis.call('ZCARD', waiting) + lapsed,
    redis.call('ZCARD', pending) - lapsed,
    redis.call('ZCARD', group_key('parked', group)),
    tonumber(missed) or 0,
    math.max(now - oldest / 1000, now - lapsed_at, 0),
    tonumber(redis.call('ZSCORE', GROUP_BYTES, group)) or 0,
    now - (seen or now),
  }
end
return rows
