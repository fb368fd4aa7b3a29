-- Subscriber groups. A group's id is its owner, which is a tenant or '', a colon, and its name.
--
-- Each group has its own queue of deliveries on each shard, and feed.lua adds to it. A delivery is
-- named by an *entry*: "ID ORDER PART BYTES". The first two name the job. PART is the field of the
-- job's hash that is delivered, and BYTES is the memory that the delivery keeps in use.
--
-- Until it is acknowledged, an entry is in exactly one of a group's four sorted sets:
--
-- waiting   by the time from which it may be delivered, in microseconds
-- suspect   the same, for one whose subscribers keep dying or leaving: see `deliver_again`
-- pending   a subscriber holds it, by the end of its lease
-- parked    it is set aside until someone replays it, by the time at which it was parked
--
-- The group's hash `state` has, for each entry that has been delivered, "COUNT DUE TOKEN". DUE
-- is its last score in `waiting`. The token is empty unless the entry is pending. Its holder chose
-- it, and its first 8 digits name the holder's process. The hash also maps each token back to its
-- entry, "reason ENTRY" to why that was parked, and "suspect PROCESS" to the token of its suspect.

local GROUPS = base .. 'groups' -- a hash of each group's settings: see `StoredGroup`
local GROUP_BYTES = base .. 'groups:bytes' -- a sorted set of groups, by the memory that they keep
local GROUP_TASKS = base .. 'groups:tasks' -- a hash of unfinished work: see `continue_task`
local DELIVERIES = base .. 'deliveries' -- "ENTRY GROUP" for all groups, by the time of its adding
local MAX_MISSED_IDS = 100000 -- that one group has yet to be told of
local BYTES_PER_DELIVERY = 400 -- what it takes in the group's keys, apart from the job's data
local SUSPECT_AFTER = 2 -- deliveries
local CHUNK = 500 -- how many entries one call handles, so that no script holds Redis up
local SETS = { 'pending', 'waiting', 'suspect', 'parked' }

local function group_key(part, group) return base .. 'group:' .. part .. ':' .. group end
local function owner_of(group) return group:match('^[^:]*') end
local function owned_groups_key(owner) return base .. 'groups:of:' .. owner end

-- The groups that subscribe to `on` for one tenant's jobs, or with the scope '*' for all jobs.
local function subscribed_groups_key(on, scope) return base .. 'groups:on:' .. on .. ':' .. scope end

local function settings_of(group)
  local stored = redis.call('HGET', GROUPS, group)
  return stored and cjson.decode(stored) or nil
end

local function passes_filter(filter, job)
  if (filter.model or job.model) ~= job.model or (filter.lane or job.lane) ~= job.lane then return false end
  for _, scope in ipairs(filter.scopes) do
    if scope == '*' or scope == job.tenant then return true end
  end
  return false
end

-- The key of the hash that has an entry's data, or nil if Redis no longer has it.
local function hash_of(entry)
  local id, order = entry:match('^(%S+) (%S+)')
  if redis.call('HGET', job_key(id), 'order') == order then return job_key(id) end
  return redis.call('EXISTS', kept_key(id, order)) == 1 and kept_key(id, order) or nil
end

local woken = {}
local function wake_group(group)
  if not woken[group] then wake(group_key('bell', group)) end
  woken[group] = true
end

local function add_group_bytes(group, bytes)
  if tonumber(redis.call('ZINCRBY', GROUP_BYTES, bytes, group)) <= 0 then
    redis.call('ZREM', GROUP_BYTES, group)
  end
  add_tenant_bytes(owner_of(group), bytes)
end

-- Does nothing if the group has this delivery already.
local function add_delivery(group, job, part, stamp)
  local key = job_key(job.id)
  local bytes = BYTES_PER_DELIVERY + redis.call('HSTRLEN', key, part) + redis.call('HSTRLEN', key, 'body')
  local entry = table.concat({ job.id, job.order, part, bytes }, ' ')
  if redis.call('ZADD', DELIVERIES, 'NX', now, entry .. ' ' .. group) == 0 then return end
  redis.call('ZADD', group_key('waiting', group), stamp, entry)
  redis.call('HINCRBY', key, 'holds', 1)
  if part == 'result' then redis.call('HSET', key, 'is_result_held', 1) end
  update_ttl(key)
  add_group_bytes(group, bytes)
  wake_group(group)
end

local function suspect_field(token) return 'suspect ' .. token:sub(1, 8) end

-- Take an entry out of whichever set it is in, and forget its holder. Returns it as a `delivery`.
local function unlist(group, entry)
  local state = group_key('state', group)
  local stored = redis.call('HGET', state, entry)
  if not stored then -- it has never been delivered
    redis.call('ZREM', group_key('waiting', group), entry)
    return { entry = entry, count = 0, due = 0 }
  end
  local count, due, token = stored:match('^(%d+) (%S+) (.*)$')
  redis.call('HDEL', state, entry, token, 'reason ' .. entry)
  if token ~= '' and redis.call('HGET', state, suspect_field(token)) == token then
    redis.call('HDEL', state, suspect_field(token))
    wake_group(group) -- that process may now take another suspect
  end
  for _, set in ipairs(SETS) do
    if redis.call('ZREM', group_key(set, group), entry) == 1 then break end
  end
  return { entry = entry, count = tonumber(count), due = due }
end

local function move(group, delivery, set, score, token)
  local entry, state = delivery.entry, group_key('state', group)
  redis.call('ZADD', group_key(set, group), score, entry)
  local stored = table.concat({ delivery.count, string.format('%.0f', delivery.due), token or '' }, ' ')
  redis.call('HSET', state, entry, stored, unpack(token and { token, entry } or {}))
end

local function park(group, delivery, reason)
  move(group, delivery, 'parked', now)
  redis.call('HSET', group_key('state', group), 'reason ' .. delivery.entry, reason)
end

-- Put an unlisted delivery back in its place, or `delay` ms from now, unless it has had all its
-- deliveries. `how` says how the last one ended.
--
-- Without a `delay`, its subscriber died or left. One bad delivery can crash a process that holds
-- many, and they would all be parked together. So one that was delivered twice becomes a suspect,
-- and a process holds only one suspect at a time.
local function deliver_again(group, delivery, how, delay)
  local count, max_deliveries = delivery.count, settings_of(group).max_deliveries
  if count >= max_deliveries then
    return park(group, delivery, 'Delivered ' .. count .. ' times. The last subscriber ' .. how .. '.')
  end
  local is_suspect = not delay and count >= math.min(SUSPECT_AFTER, max_deliveries - 1)
  local due = delay and delay > 0 and now_us + delay * 1000 or delivery.due
  move(group, delivery, is_suspect and 'suspect' or 'waiting', due)
  wake_group(group)
end

-- Returns false if the group has no such delivery.
local function remove_delivery(group, entry)
  if redis.call('ZREM', DELIVERIES, entry .. ' ' .. group) == 0 then return false end
  unlist(group, entry)
  add_group_bytes(group, 0 - entry:match('%d+$'))
  local key = hash_of(entry)
  if key and redis.call('HINCRBY', key, 'holds', -1) <= 0 then
    redis.call('HDEL', key, 'holds')
    update_ttl(key)
  end
  return true
end

-- Record a delivery that expired unacknowledged. groups/take.lua reports these to a subscriber.
local function note_missed(group, id)
  local missed = redis.call('HINCRBY', group_key('figures', group), 'missed', 1)
  local reported = redis.call('HGET', group_key('figures', group), 'reported') or 0
  if missed - reported <= MAX_MISSED_IDS then redis.call('RPUSH', group_key('missed', group), id) end
  wake_group(group)
end

local function miss(group, entry)
  if not remove_delivery(group, entry) then return false end
  note_missed(group, entry:match('^%S+'))
  return true
end

-- Returns whether more are left.
local function miss_overdue_deliveries()
  if redis.call('EXISTS', DELIVERIES) == 0 then return false end
  local kept_for = retention_unread()
  local overdue = redis.call('ZRANGEBYSCORE', DELIVERIES, 0, now - kept_for, 'LIMIT', 0, CHUNK)
  for _, delivery in ipairs(overdue) do
    local entry, group = delivery:match('^(%S+ %S+ %S+ %S+) (.*)$')
    local key = hash_of(entry)
    local retained_until, expires =
      unpack(key and redis.call('HMGET', key, 'retained_until', 'expires') or {})
    if retained_until and math.min(retained_until, expires) > now then
      -- The lane's retention is longer. Keep the delivery until then, since the job is stored anyway.
      redis.call('ZADD', DELIVERIES, retained_until - kept_for, delivery)
    else
      miss(group, entry)
    end
  end
  return #overdue == CHUNK
end

-- Have the group get the results that are stored now. Later ones reach it through feed.lua.
local function start_backfill(group)
  local newest = redis.call('ZRANGE', ENDED, -1, -1, 'WITHSCORES')[2]
  if newest then redis.call('HSET', GROUP_TASKS, group, 'backfill 0 ' .. newest) end
end

local function backfill(group, after, up_to)
  local settings = settings_of(group)
  local ended = redis.call('ZRANGEBYSCORE', ENDED, '(' .. after, up_to, 'WITHSCORES', 'LIMIT', 0, CHUNK)
  for i = 1, #ended, 2 do
    local job = job_from(ended[i])
    if job and passes_filter(settings, job) then add_delivery(group, job, 'result', ended[i + 1]) end
  end
  return #ended == 2 * CHUNK and 'backfill ' .. ended[#ended] .. ' ' .. up_to
end

local function clear(group)
  for _, set in ipairs(SETS) do
    local entries = redis.call('ZRANGE', group_key(set, group), 0, CHUNK - 1)
    for _, entry in ipairs(entries) do
      if not remove_delivery(group, entry) then unlist(group, entry) end
    end
    if #entries == CHUNK then return 'clear' end
  end
  redis.call('DEL', group_key('state', group), group_key('figures', group), group_key('missed', group))
end

-- Backfilling a group and clearing a removed one can each involve millions of entries. So they are
-- stored as tasks, and done a chunk at a time. Housekeeping finishes any that a client left.
-- Returns whether the group's task needs another call.
local function continue_task(group)
  local task = redis.call('HGET', GROUP_TASKS, group)
  if not task then return false end
  if task == 'clear' then task = clear(group) else task = backfill(group, task:match('(%S+) (%S+)$')) end
  if task then redis.call('HSET', GROUP_TASKS, group, task) else redis.call('HDEL', GROUP_TASKS, group) end
  return task and true or false
end

local function create_group(group, stored)
  local settings = cjson.decode(stored)
  redis.call('HSET', GROUPS, group, stored)
  redis.call('SADD', owned_groups_key(owner_of(group)), group)
  redis.call('HSET', group_key('figures', group), 'seen', now)
  for _, scope in ipairs(settings.scopes) do
    redis.call('HSET', subscribed_groups_key(settings.on, scope), group, stored)
  end
end
