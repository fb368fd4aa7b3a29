-- Passes what emit.lua writes on to subscriber groups and watchers, in the same step. A deployment
-- that has neither pays one EXISTS for each call.

local WATCHERS = base .. 'watchers' -- their filters as JSON, by the ends of their leases
local MAX_WATCHER_LAG = 100000 -- entries

local is_followed = redis.call('EXISTS', GROUPS, WATCHERS) > 0
local has_groups = is_followed and redis.call('EXISTS', GROUPS) == 1

local watchers = {}
if is_followed then
  for i, filter in ipairs(redis.call('ZRANGEBYSCORE', WATCHERS, now, '+inf')) do
    watchers[i] = cjson.decode(filter)
  end
end

-- The time in microseconds, but different at each call, so that it keeps things in order.
local last_stamp
local function next_stamp()
  last_stamp = last_stamp or redis.call('ZRANGE', ENDED, -1, -1, 'WITHSCORES')[2] or 0
  last_stamp = math.max(last_stamp + 1, now_us)
  return last_stamp
end

local subscribed = {} -- each key's groups and their settings, decoded once
local function groups_for(on, job)
  local found = {}
  for _, scope in ipairs(has_groups and { job.tenant, '*' } or {}) do
    local key = subscribed_groups_key(on, scope)
    if not subscribed[key] then
      subscribed[key] = as_table(redis.call('HGETALL', key))
      for group, stored in pairs(subscribed[key]) do subscribed[key][group] = cjson.decode(stored) end
    end
    for group, settings in pairs(subscribed[key]) do
      if passes_filter(settings, job) then found[#found + 1] = group end
    end
  end
  return found
end

local function feed_result(job, stamp)
  for _, group in ipairs(groups_for('result', job)) do add_delivery(group, job, 'result', stamp) end
end

-- See `Note` in worker/outbox.py. An event is copied into the job's hash, because a delivery can
-- outlast the job's streams.
local function feed_events(job, note)
  for _, item in ipairs(note.events) do
    local on, part, event = unpack(item)
    local groups, stamp = groups_for(on, job), next_stamp()
    if #groups > 0 then redis.call('HSET', job_key(job.id), part, event, 'metadata', note.metadata) end
    for _, group in ipairs(groups) do add_delivery(group, job, part, stamp) end
  end
end

-- Each watcher has a stream of its own, which gets a copy of the entries of its jobs. So it misses
-- nothing of a job that is deleted at once. A job's watchers are chosen at its first entry.
local function feed_watchers(id, position, sum, data, is_last)
  local tokens = redis.call('HGET', job_key(id), 'watchers') or ''
  if position == '1' then
    local job = job_of(id)
    for _, watcher in ipairs(watchers) do
      if passes_filter(watcher, job) then tokens = tokens .. ' ' .. watcher.token end
    end
    if tokens ~= '' then redis.call('HSET', job_key(id), 'watchers', tokens) end
  end
  for token in tokens:gmatch('%S+') do
    local stream = base .. 'watch:' .. token
    redis.call('XADD', stream, 'NOMKSTREAM', '*',
      'sum', sum, 'data', data, 'job', id, 'position', position, 'last', is_last and 1 or 0)
    -- The watcher notices that its stream is gone, and raises an error.
    if redis.call('XLEN', stream) > MAX_WATCHER_LAG then redis.call('UNLINK', stream) end
  end
end
