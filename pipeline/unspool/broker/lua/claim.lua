-- Lease waiting jobs to a worker. Returns {now, streak, {job...}, backlog}.
local role, pool, worker, fence, lease, free, preemptible, streak, requeue_up_to, takes_suspect,
  held, slots, shard_index, shards, away_after, preempt_after = unpack(ARGV)
pool, takes_suspect, requeue_up_to = base .. pool, takes_suspect == '1', math.min(requeue_up_to + 0, now)
lease, free, preemptible, streak = lease + 0, free + 0, preemptible + 0, streak + 0
held, slots, shard_index, shards = held + 0, slots + 0, shard_index + 0, shards + 0
away_after, preempt_after = away_after + 0, preempt_after + 0
local BATCH_SHARE_EVERY = 10 -- while both lanes wait, every tenth start is a batch job's
local DEFER_FOR = 100 -- ms that a job waits for a less loaded worker, before any may take it
local LOAD_SLACK = 1.05
local REGISTRY_TTL = 2000 -- ms; workers call at least five times as often
local MAX_BYTES = 16 * 2 ^ 20 -- of all the jobs in one claim
local MAX_PASSED_BYTES = 2 ^ 18 -- of one job
local MEMO_GRACE = 120000 -- ms; longer than a worker waits for Redis

local leases, loads = pool .. ':leases', pool .. ':roll:loads'

-- Lay the live workers, in the order of their names, along the same line as the shards. A worker's
-- home is the shards that its stretch overlaps. Each shard keeps its own roll, and needs no other.
local function register_worker()
  local expiries, names = pool .. ':roll:expiries', pool .. ':roll:names'
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, now)) do
    for _, set in ipairs({ expiries, names, loads }) do redis.call('ZREM', set, gone) end
  end
  redis.call('ZADD', expiries, now + math.min(lease, REGISTRY_TTL), worker)
  redis.call('ZADD', names, 0, worker)
  for _, set in ipairs({ expiries, names, loads }) do redis.call('PEXPIRE', set, REGISTRY_TTL) end
  local rank, workers = redis.call('ZRANK', names, worker), redis.call('ZCARD', names)
  return rank * shards < (shard_index + 1) * workers and shard_index * workers < (rank + 1) * shards
end

-- How many new jobs the worker may take, before a peer at home here is clearly less loaded.
local function fair_share()
  local lightest = redis.call('ZRANGE', loads, 0, 0, 'WITHSCORES')[2]
  return lightest and math.floor(lightest * slots * LOAD_SLACK) + 1 - held or math.huge
end

local function waited(id)
  local submitted, started, ended =
    unpack(redis.call('HMGET', job_key(id), 'submitted', 'started', 'ended'))
  return now - (role == 'parser' and (started or ended) or submitted or 0)
end

-- The priority of the most pressing queue that holds a job, and how long its first has waited.
local function most_pressing()
  for _, queue in ipairs({ 'suspects', 'interactive', 'batch' }) do
    local id = redis.call('ZRANGE', pool .. ':' .. queue, 0, 0)[1]
    if id then return queue == 'batch' and 1 or 2, waited(id) end
  end
  return 0, 0
end

local is_home, has_deferred = register_worker(), false

local function is_on_last_try(id)
  return tonumber(redis.call('HGET', job_key(id), role .. '_strikes') or 0) >= MAX_STRIKES - 1
end

local function describe(taken)
  local jobs = {}
  for _, item in ipairs(taken) do
    local id, is_batch_share = item[1], item[2]
    if holds(role, id, fence) then
      local job = job_key(id)
      -- A script is slow to pass megabytes, so the worker fetches those itself. No field is ''.
      local size = redis.call('HSTRLEN', job, 'body')
      if role == 'generator' then size = size + redis.call('HSTRLEN', job, 'plan') end
      local is_small = size <= MAX_PASSED_BYTES
      local fields = redis.call('HMGET', job, is_small and 'body' or '', 'seed', 'lane',
        role .. '_suspect', is_small and role == 'generator' and 'plan' or '',
        role == 'parser' and 'parser_verdict' or '')
      local written = redis.call('XLEN', stream_of(role, id))
      jobs[#jobs + 1] = { id, is_batch_share, is_on_last_try(id) and 1 or 0, written, unpack(fields) }
      redis.call('ZADD', leases, now + lease, id)
    end
  end
  return { now, streak, jobs, { is_home and 1 or 0, has_deferred and 1 or 0, most_pressing() } }
end

-- The same fence again means that the reply was lost. Another means that it arrived.
local memo_key = base .. 'claim:' .. worker
local memo = redis.call('GET', memo_key)
memo = memo and cmsgpack.unpack(memo)
if memo and memo.fence == fence then
  streak = memo.streak
  return describe(memo.taken)
end
if memo then redis.call('DEL', memo_key) end

-- Only eviction or an operator removes the hash of a live job.
local function drop_if_gone(set, id)
  if redis.call('EXISTS', job_key(id)) == 1 then return false end
  redis.call('DEL', tokens_key(id), events_key(id))
  return redis.call('ZREM', set, id)
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, requeue_up_to, 'LIMIT', 0, 1000)) do
  if not drop_if_gone(leases, id) then
    local was_held = redis.call('HEXISTS', job_key(id), role .. '_fence') == 1
    give_up(role, id, was_held and 'let its lease run out')
  end
end

redis.call('ZREM', loads, worker)
local share, min_wait = 0, away_after
if is_home then share, min_wait = fair_share(), DEFER_FOR end

local taken, bytes = {}, 0
local function take(queue, latest_order, is_batch_share)
  local set = pool .. ':' .. queue
  local id = redis.call('ZRANGEBYSCORE', set, 0, latest_order or '+inf', 'LIMIT', 0, 1)[1]
  if not id or bytes > MAX_BYTES then return false end
  if drop_if_gone(set, id) then return take(queue, latest_order, is_batch_share) end
  if #taken >= share and queue ~= 'suspects' and waited(id) < min_wait then
    has_deferred = is_home
    return false
  end
  local job = job_key(id)
  redis.call('ZREM', set, id)
  -- The opening record is no progress: a job that kills its engine still gets that far.
  local mark = math.max(redis.call('XLEN', stream_of(role, id)), role == 'parser' and 0 or 1)
  redis.call('HSET', job, role .. '_fence', fence, role .. '_mark', mark, role .. '_owner', worker)
  if role == 'generator' then
    redis.call('HSET', job, 'state', 'running')
    redis.call('HINCRBY', job, 'attempts', 1)
  end
  bytes = bytes + redis.call('HSTRLEN', job, 'body')
  taken[#taken + 1] = { id, is_batch_share and 1 or 0 }
  return true
end

-- `streak` counts the interactive starts that kept a batch job waiting. Only a turn resets it,
-- since a batch job that starts without one may be pre-empted before its first token.
local function take_next()
  if streak >= BATCH_SHARE_EVERY - 1 and take('batch', nil, true) then
    streak = 0
    return true
  end
  if not take('interactive') then return take('batch') end
  streak = streak + redis.call('EXISTS', pool .. ':batch')
  return true
end

-- A last try gets no new company, which could hold the real killer.
if not (takes_suspect and take('suspects') and is_on_last_try(taken[1][1])) then
  while #taken < free and take_next() do end
  while #taken < free + preemptible and take('interactive', (now - preempt_after) * 1000) do
    streak = streak + 1
  end
end

if is_home and free > 0 then
  redis.call('ZADD', loads, (held + #taken) / slots, worker)
  redis.call('PEXPIRE', loads, REGISTRY_TTL)
end
if #taken > 0 then
  memo = cmsgpack.pack({ fence = fence, streak = streak, taken = taken })
  redis.call('SET', memo_key, memo, 'PX', lease + MEMO_GRACE)
end
return describe(taken)
