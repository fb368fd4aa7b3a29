-- Give a subscriber group its next result. Returns one of:
--   {'result', reference, json}
--   {'missed', count, ids}     results expired before the group acknowledged them
--   {'wait', last reference}   there is nothing new, so wait for an entry after this one
--   {'again'}                  the script only cleaned up, so call it again
local group, redeliver_after = unpack(ARGV)
local CONSUMER = 'any' -- subscribers share one name, so that dead ones leave nothing behind

if drop_expired_references() then return { 'again' } end
local is_new = not redis.pcall('XGROUP', 'CREATE', feed, group, 0, 'MKSTREAM').err
-- A destroyed group of the same name may have left a record of missed results.
if is_new then forget_missed(group) end
local missed = redis.call('HGET', feed .. ':missed', group)
if missed then return { 'missed', missed, redis.call('LRANGE', missed_ids_key(group), 0, -1) } end

local entry
local overdue = redis.call('XPENDING', feed, group, 'IDLE', redeliver_after, '-', '+', 1)[1]
if overdue then
  entry = redis.call('XCLAIM', feed, group, CONSUMER, 0, overdue[1])[1]
  if not entry then return { 'again' } end
else
  local fresh = redis.call('XREADGROUP', 'GROUP', group, CONSUMER, 'COUNT', 1, 'STREAMS', feed, '>')
  if not fresh then
    local last = redis.call('XREVRANGE', feed, '+', '-', 'COUNT', 1)[1]
    return { 'wait', last and last[1] or '0-0' }
  end
  entry = fresh[1][2][1]
end

local reference, fields = entry[1], as_table(entry[2])
local seed, result = unpack(redis.call('HMGET', job_key(fields.job), 'seed', 'result'))
if seed == fields.seed then return { 'result', reference, result } end
drop_reference(reference, true)
return { 'again' }
