-- Stands before every script that touches the results feed.

local feed = base .. 'results'
local MAX_IDS = 10000 -- of expired jobs, and of those that one group has missed
local IDS_KEPT_FOR = 30 * 24 * 3600 * 1000

local function groups()
  local found = {}
  if redis.call('EXISTS', feed) == 1 then
    for i, group in ipairs(redis.call('XINFO', 'GROUPS', feed)) do found[i] = as_table(group) end
  end
  return found
end

local function is_after(a, b)
  local a_time, a_count = a:match('(%d+)-(%d+)')
  local b_time, b_count = b:match('(%d+)-(%d+)')
  if a_time ~= b_time then return tonumber(a_time) > tonumber(b_time) end
  return tonumber(a_count) > tonumber(b_count)
end

local function missed_ids_key(group) return feed .. ':missed:' .. group end

local function forget_missed(group)
  redis.call('HDEL', feed .. ':missed', group)
  redis.call('DEL', missed_ids_key(group))
end

local function note_missed(group, id)
  local missed = redis.call('HINCRBY', feed .. ':missed', group, 1)
  if id and missed <= MAX_IDS then redis.call('RPUSH', missed_ids_key(group), id) end
  redis.call('PEXPIRE', missed_ids_key(group), IDS_KEPT_FOR)
end

-- The latest ids are kept, so that an expired job can be told from one that never existed.
local function note_expired(id)
  local expired = base .. 'expired'
  redis.call('ZADD', expired, now, id)
  redis.call('ZREMRANGEBYRANK', expired, 0, -MAX_IDS - 1)
  redis.call('PEXPIRE', expired, IDS_KEPT_FOR)
end

-- If the result expired, each group that had not acknowledged it is owed word of that.
local function drop_reference(reference, has_expired)
  local all = groups()
  local entry = has_expired and redis.call('XRANGE', feed, reference, reference)[1]
  local id = entry and as_table(entry[2]).job
  if id then note_expired(id) end
  for _, group in ipairs(all) do
    local was_pending = redis.call('XACK', feed, group.name, reference) == 1
    if has_expired and (was_pending or is_after(reference, group['last-delivered-id'])) then
      note_missed(group.name, id)
    end
  end
  redis.call('XDEL', feed, reference)
  redis.call('ZREM', feed .. ':expiry', reference)
  if #all == 0 and redis.call('XLEN', feed) == 0 then redis.call('DEL', feed) end
end

-- Returns whether more are left.
local function drop_expired_references()
  local expired = redis.call('ZRANGEBYSCORE', feed .. ':expiry', 0, now, 'LIMIT', 0, 1000)
  for _, reference in ipairs(expired) do drop_reference(reference, true) end
  return #expired == 1000
end
