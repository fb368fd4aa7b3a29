-- Describe the groups of one owner, or with '*' those of all. Changes nothing. Returns a row for
-- each: see `GroupCensus` in store/group_scripts.py.
local owner = unpack(ARGV)

local MAX_PENDING_READ = 200

-- The time in microseconds from which the group's oldest waiting or pending delivery has been due.
local function oldest_due(group)
  local oldest = now_us
  for _, set in ipairs({ 'waiting', 'suspect' }) do
    oldest = math.min(oldest, redis.call('ZRANGE', group_key(set, group), 0, 0, 'WITHSCORES')[2] or oldest)
  end
  for _, entry in ipairs(redis.call('ZRANGE', group_key('pending', group), 0, MAX_PENDING_READ - 1)) do
    oldest = math.min(oldest, redis.call('HGET', group_key('state', group), entry):match(' (%S+)'))
  end
  return oldest
end

local groups = owner == '*' and redis.call('HKEYS', GROUPS) or redis.call('SMEMBERS', owned_groups_key(owner))
local rows = {}
for i, group in ipairs(groups) do
  local function size(set) return redis.call('ZCARD', group_key(set, group)) end
  local lapsed = redis.call('ZCOUNT', group_key('pending', group), 0, now) -- nobody holds these
  local missed, seen = unpack(redis.call('HMGET', group_key('figures', group), 'missed', 'seen'))
  rows[i] = {
    group,
    redis.call('HGET', GROUPS, group),
    size('waiting') + size('suspect') + lapsed,
    size('pending') - lapsed,
    size('parked'),
    tonumber(missed) or 0,
    (now_us - oldest_due(group)) / 1000,
    tonumber(redis.call('ZSCORE', GROUP_BYTES, group)) or 0,
    now - (seen or now),
  }
end
return rows
