-- Lease a group's next delivery to the subscriber that chose `token`. Returns one of:
--   {'taken', entry, count, data, metadata}
--   {'missed', the group's total of missed deliveries, how many are new, their jobs' ids}
--   {'nothing', the last id of the group's wake-up stream, ms until one may be due or 0}
--   {'again'}   the script only cleaned up, so call it again
--   {'gone'}    there is no such group
local group, token, lease = unpack(ARGV)
local waiting, pending, figures =
  group_key('waiting', group), group_key('pending', group), group_key('figures', group)

if redis.call('HEXISTS', GROUPS, group) == 0 then return { 'gone' } end
redis.call('HSET', figures, 'seen', now)

-- A report of missed deliveries is leased too. It comes again unless groups/settle.lua confirms it.
local missed, reported, report_until, reporter =
  unpack(redis.call('HMGET', figures, 'missed', 'reported', 'report_until', 'reporter'))
local unreported = (missed or 0) - (reported or 0)
if unreported > 0 and (reporter == token or now >= (report_until or 0) + 0) then
  redis.call('HSET', figures, 'report_until', now + lease, 'reporter', token)
  return { 'missed', missed + 0, unreported, redis.call('LRANGE', group_key('missed', group), 0, -1) }
end

for _, entry in ipairs(redis.call('ZRANGEBYSCORE', pending, 0, now, 'LIMIT', 0, CHUNK)) do
  deliver_again(group, entry, unlist(group, entry), 0, 'died or dropped it')
end

local entry = redis.call('HGET', group_key('state', group), token) -- if this call is a repeat
local is_repeat = entry
if not entry then
  local first, due = unpack(redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES'))
  local due_in = first and math.floor((due - now_us) / 1000)
  if not first or due_in > 0 then
    local last = redis.call('XREVRANGE', group_key('bell', group), '+', '-', 'COUNT', 1)[1]
    return { 'nothing', last and last[1] or '0-0', due_in or 0 }
  end
  entry = first
end

local key = hash_of(entry)
if not key then
  miss(group, entry)
  return { 'again' }
end
local count = unlist(group, entry) + (is_repeat and 0 or 1)
move(group, entry, 'pending', now + lease, count, token)
return { 'taken', entry, count, unpack(redis.call('HMGET', key, entry:match('^%S+ %S+ (%S+)'), 'metadata')) }
