-- Prepended to every script that reads or trims the feed.
--
-- The feed is a shard's stream of ended jobs. emit.lua adds an entry, holding the job's id and
-- checksum seed, when it stores a result. The id of that entry is called a reference. Each
-- subscriber group is a Redis consumer group on the feed.
--
-- Acknowledging does not remove an entry, because other groups may still need it. An entry is
-- removed when its job is deleted or expires, and `results:expiry` holds the expiry times. If a
-- result expires before a group has acknowledged it, it is recorded as missed by that group, and
-- deliver.lua reports that to one of the group's subscribers.

local feed = base .. 'results'
local MAX_IDS = 10000 -- how many ids are kept of expired jobs, and of each group's missed jobs
local IDS_KEPT_FOR = 30 * 24 * 3600 * 1000 -- ms

local function groups()
  local found = {}
  if redis.call('EXISTS', feed) == 1 then
    for i, group in ipairs(redis.call('XINFO', 'GROUPS', feed)) do found[i] = as_table(group) end
  end
  return found
end

-- Whether the stream entry id `a` comes after `b`.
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

-- Keep the ids of the jobs that expired most recently, so that a client can tell an expired job
-- from one that never existed.
local function note_expired(id)
  local expired = base .. 'expired'
  redis.call('ZADD', expired, now, id)
  redis.call('ZREMRANGEBYRANK', expired, 0, -MAX_IDS - 1)
  redis.call('PEXPIRE', expired, IDS_KEPT_FOR)
end

-- Remove an entry from the feed. With `has_expired`, also record it as missed by every group that
-- has not acknowledged it, whether or not it was delivered.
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

-- Remove up to 1000 expired entries. Returns whether there may be more.
local function drop_expired_references()
  local expired = redis.call('ZRANGEBYSCORE', feed .. ':expiry', 0, now, 'LIMIT', 0, 1000)
  for _, reference in ipairs(expired) do drop_reference(reference, true) end
  return #expired == 1000
end
