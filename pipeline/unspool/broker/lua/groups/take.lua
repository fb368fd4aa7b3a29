-- Lease a group's next delivery to the subscriber that chose `token`. Returns one of:
--   {'taken', entry, count, data, metadata}
--   {'missed', the group's total of missed deliveries, how many are new, their jobs' ids}
--   {'nothing', the last id of the group's wake-up stream, ms until one may be due or 0}
--   {'again'}   the script only cleaned up, so call it again
--   {'gone'}    there is no such group, or it was made anew and no longer has these `settings`
local group, settings, token, lease = unpack(ARGV)
local waiting, pending, figures =
  group_key('waiting', group), group_key('pending', group), group_key('figures', group)

local stored = redis.call('HGET', GROUPS, group)
if not stored or (settings ~= '' and settings ~= stored) then return { 'gone' } end
local seen, missed, reported, report_until, reporter =
  unpack(redis.call('HMGET', figures, 'seen', 'missed', 'reported', 'report_until', 'reporter'))
if now - (seen or 0) >= 1000 then redis.call('HSET', figures, 'seen', now) end

-- A report of missed deliveries is leased too. It comes again unless groups/settle.lua confirms it.
local unreported = (missed or 0) - (reported or 0)
if unreported > 0 and (reporter == token or now >= (report_until or 0) + 0) then
  redis.call('HSET', figures, 'report_until', now + lease, 'reporter', token)
  return { 'missed', missed + 0, unreported, redis.call('LRANGE', group_key('missed', group), 0, -1) }
end

for _, entry in ipairs(redis.call('ZRANGEBYSCORE', pending, 0, now, 'LIMIT', 0, CHUNK)) do
  deliver_again(group, unlist(group, entry), 'died or dropped it')
end

local state = group_key('state', group)

-- The next entry, its score, and whether it is a suspect.
local function first_entry()
  local suspect, since = unpack(redis.call('ZRANGE', group_key('suspect', group), 0, 0, 'WITHSCORES'))
  if suspect and redis.call('HEXISTS', state, suspect_field(token)) == 0 then return suspect, since, true end
  return unpack(redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES'))
end

local entry, due, is_suspect = redis.call('HGET', state, token) -- if this call is a repeat
if not entry then
  entry, due, is_suspect = first_entry()
  local due_in = entry and math.floor((due - now_us) / 1000)
  if not entry or due_in > 0 then
    local last = redis.call('XREVRANGE', group_key('bell', group), '+', '-', 'COUNT', 1)[1]
    return { 'nothing', last and last[1] or '0-0', due_in or 0 }
  end
end

local key = hash_of(entry)
if not key then
  if not miss(group, entry) then unlist(group, entry) end
  return { 'again' }
end
is_suspect = is_suspect or (not due and redis.call('HGET', state, suspect_field(token)) == token)
local delivery = unlist(group, entry)
if due then delivery.count, delivery.due = delivery.count + 1, due end
move(group, delivery, 'pending', now + lease, token)
if is_suspect then redis.call('HSET', state, suspect_field(token), token) end
local data, metadata = unpack(redis.call('HMGET', key, entry:match('^%S+ %S+ (%S+)'), 'metadata'))
return { 'taken', entry, delivery.count, data, metadata }
