-- Stands before every script that touches the results feed.

local feed = base .. 'results'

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

-- If the result expired, each group that had not acknowledged it is owed word of that.
local function drop_reference(reference, has_expired)
  local all = groups()
  for _, group in ipairs(all) do
    local was_pending = redis.call('XACK', feed, group.name, reference) == 1
    if has_expired and (was_pending or is_after(reference, group['last-delivered-id'])) then
      redis.call('HINCRBY', feed .. ':missed', group.name, 1)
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
