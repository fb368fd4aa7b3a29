-- Do one `action` to deliveries of a group. Each row is a token and its entry. Returns the indexes,
-- from 0, of the rows that are no longer held under their tokens, and so were left as they are.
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
  if not entry or redis.call('HEXISTS', GROUPS, group) == 0 then return false end
  if action == 'extend' then
    redis.call('HSET', figures, 'seen', now)
    redis.call('ZADD', group_key('pending', group), 'XX', now + ms, entry)
    return true
  end
  local count = unlist(group, entry)
  if action == 'park' then
    park(group, entry, count, reason)
  elseif action == 'retry' then
    deliver_again(group, entry, count, ms + 0, 'asked for a retry')
  else
    deliver_again(group, entry, action == 'untake' and count - 1 or count, 0, 'left without `ack`')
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
