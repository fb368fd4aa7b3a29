-- Do one `action` to deliveries of a group. Each row is a token and its entry. Returns the indexes,
-- from 0, of the rows that are no longer held under their tokens, and so were left as they are.
-- Returns nil if there is no such group.
--
-- ack       It is done. This counts even after the lease has ended, since the work is done.
-- extend    Renew its lease for `ms`.
-- retry     Deliver it again in `ms`.
-- release   Its subscriber is leaving, so deliver it again at once.
-- untake    The same, but it never reached the subscriber's code, so it does not count.
-- park      Set it aside, for this `reason`.
--
-- For a report of missed deliveries, the entry is the total that take.lua gave with it.
local group, action, ms, reason = unpack(ARGV, 1, 4)
if redis.call('HEXISTS', GROUPS, group) == 0 then return nil end

local function confirm_report(total)
  local figures = group_key('figures', group)
  local missed, reported = unpack(redis.call('HMGET', figures, 'missed', 'reported'))
  local count = math.min(total, missed or 0) - (reported or 0)
  if count <= 0 then return end
  redis.call('LTRIM', group_key('missed', group), count, -1)
  redis.call('HINCRBY', figures, 'reported', count)
  redis.call('HDEL', figures, 'report_until', 'reporter')
end

local function acknowledge(entry)
  if entry:match('^%d+$') then return confirm_report(entry) end
  local job = entry:match('^%S+ %S+ result ') and job_from(entry)
  if remove_delivery(group, entry) and job then mark_read(job) end
end

local function settle(token)
  local figures = group_key('figures', group)
  if action == 'untake' and redis.call('HGET', figures, 'reporter') == token then
    redis.call('HDEL', figures, 'report_until', 'reporter')
  end
  local entry = redis.call('HGET', group_key('state', group), token)
  if not entry then return false end
  if action == 'extend' then
    redis.call('HSET', figures, 'seen', now)
    redis.call('ZADD', group_key('pending', group), 'XX', now + ms, entry)
    return true
  end
  local delivery = unlist(group, entry)
  if action == 'park' then
    park(group, delivery, reason)
  elseif action == 'retry' then
    deliver_again(group, delivery, 'asked for a retry', ms + 0)
  elseif action == 'release' then
    deliver_again(group, delivery, 'left without `ack`')
  else
    delivery.count = delivery.count - 1
    deliver_again(group, delivery, '', 0)
  end
  return true
end

local lost = {}
for i = 5, #ARGV, 2 do
  if action == 'ack' then
    acknowledge(ARGV[i + 1])
  elseif not settle(ARGV[i]) then
    lost[#lost + 1] = (i - 5) / 2
  end
end
return lost
