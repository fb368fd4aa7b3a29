-- Lease waiting jobs on one shard to a worker. Every worker calls this regularly on every shard,
-- even when it has no free slot. One call does the following, in order:
--
-- 1. Register the worker, and work out whether this is one of its home shards.
-- 2. If the fence is that of the worker's last claim, the reply was lost. Return the same jobs.
-- 3. Queue again the jobs whose leases expired no later than `requeue_up_to`.
-- 4. With `takes_suspect`, take one suspect.
-- 5. Take jobs until `free` are taken. Interactive jobs go first, but the batch lane gets a share.
-- 6. Take up to `preemptible` more interactive jobs that were submitted at least `preempt_after`
--    ago. The worker will pre-empt batch jobs to make room for them.
--
-- To spread the load, a worker on a home shard takes only its fair share of new jobs at once. Its
-- load is the jobs it holds on all shards (`held`) divided by its `slots`. Beyond that share, it
-- takes only jobs that have waited for DEFER_FOR. On any other shard, it takes only jobs that have
-- waited for `away_after`. Suspects never have to wait.
--
-- Returns {now, streak, {job...}, backlog}: see `Claimed` in store/scripts.py. Times are in ms.
local role, pool, worker, fence, lease, free, preemptible, streak, requeue_up_to, takes_suspect,
  held, slots, shard_index, shards, away_after, preempt_after = unpack(ARGV)
pool, takes_suspect = base .. pool, takes_suspect == '1'
requeue_up_to = math.min(requeue_up_to + 0, now)
lease, free, preemptible, streak = lease + 0, free + 0, preemptible + 0, streak + 0
held, slots, shard_index, shards = held + 0, slots + 0, shard_index + 0, shards + 0
away_after, preempt_after = away_after + 0, preempt_after + 0
local BATCH_SHARE_EVERY = 10 -- while both lanes have jobs, every tenth job taken is a batch job
local DEFER_FOR = 100 -- ms that a job waits for a less loaded worker, before any may take it
local LOAD_SLACK = 1.05 -- a worker's load may exceed the lowest load by this factor
local REGISTRY_TTL = 2000 -- ms; workers call at least five times as often
local MAX_BYTES = 16 * 2 ^ 20 -- a claim takes no more jobs once their bodies exceed this
local MAX_PASSED_BYTES = 2 ^ 18 -- a larger body and plan are left out of the reply
local LAST_CLAIM_GRACE = 120000 -- ms; longer than a worker waits for Redis

local leases, loads = pool .. ':leases', pool .. ':roll:loads'

-- Record that the worker is alive, and return whether this is one of its home shards.
--
-- Sort the W live workers by name. With S shards, worker r's home shards are those that overlap the
-- range from r*S/W to (r+1)*S/W. Each shard keeps its own list of workers, so no other shard has to
-- be asked.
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

-- How many jobs the worker may take before it is clearly more loaded than the least loaded of the
-- other workers. Only workers that have this as a home shard, and have a free slot, are compared.
local function fair_share()
  local lightest = redis.call('ZRANGE', loads, 0, 0, 'WITHSCORES')[2]
  return lightest and math.floor(lightest * slots * LOAD_SLACK) + 1 - held or math.huge
end

-- How long ago the job was first queued for this role.
local function waited(id)
  local submitted, started, ended =
    unpack(redis.call('HMGET', job_key(id), 'submitted', 'started', 'ended'))
  return now - (role == 'parser' and (started or ended) or submitted or 0)
end

-- Returns the priority of the most urgent queue that is not empty (2 for suspects and interactive
-- jobs, 1 for batch jobs, 0 for none), and how long its first job has waited.
local function most_urgent()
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

-- Start the leases of the jobs in `taken`, and build the script's reply. A job is left out if it no
-- longer has this fence, which can happen when a claim is repeated.
local function lease_and_reply(taken)
  local jobs = {}
  for _, item in ipairs(taken) do
    local id, is_batch_share = item[1], item[2]
    if holds(role, id, fence) then
      local job = job_key(id)
      -- A script is slow to return megabytes, so the worker fetches a large body and plan itself.
      -- To leave a value out, HMGET asks for the field '', which never exists.
      local size = redis.call('HSTRLEN', job, 'body')
      if role == 'generator' then size = size + redis.call('HSTRLEN', job, 'plan') end
      local is_small = size <= MAX_PASSED_BYTES
      local fields = redis.call('HMGET', job, is_small and 'body' or '', 'seed', 'lane',
        role .. '_suspect', is_small and role == 'generator' and 'plan' or '',
        role == 'parser' and 'parser_verdict' or '')
      local written = redis.call('XLEN', stream_of(role, id))
      jobs[#jobs + 1] =
        { id, is_batch_share, is_on_last_try(id) and 1 or 0, written, unpack(fields) }
      redis.call('ZADD', leases, now + lease, id)
    end
  end
  return { now, streak, jobs, { is_home and 1 or 0, has_deferred and 1 or 0, most_urgent() } }
end

-- The worker's last claim is kept, in case its reply was lost. A worker changes its fence only
-- after it gets a reply. So the same fence means that it needs that reply again, and a new fence
-- means that the record can be deleted.
local last_claim_key = base .. 'claim:' .. worker
local last_claim = redis.call('GET', last_claim_key)
last_claim = last_claim and cmsgpack.unpack(last_claim)
if last_claim and last_claim.fence == fence then
  streak = last_claim.streak
  return lease_and_reply(last_claim.taken)
end
if last_claim then redis.call('DEL', last_claim_key) end

-- If the job's hash is missing, delete its streams and remove it from `set`. This happens to a live
-- job only if Redis evicted the hash or an operator deleted it.
local function drop_if_gone(set, id)
  if redis.call('EXISTS', job_key(id)) == 1 then return false end
  redis.call('DEL', tokens_key(id), events_key(id))
  return redis.call('ZREM', set, id)
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, requeue_up_to, 'LIMIT', 0, 1000)) do
  if not drop_if_gone(leases, id) then
    local was_held = redis.call('HEXISTS', job_key(id), role .. '_fence') == 1
    requeue(role, id, was_held and 'let its lease run out')
  end
end

redis.call('ZREM', loads, worker)
local share, min_wait = 0, away_after
if is_home then share, min_wait = fair_share(), DEFER_FOR end

local taken, bytes = {}, 0

-- Take the first job of `queue`, and return whether one was taken. With `latest_order`, the job
-- must have been submitted by that time, in microseconds.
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
  -- `requeue` sees progress if the stream grows beyond `mark`. A generator's opening record does
  -- not count, because even a job that crashes its engine gets that far.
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

-- Take one job from either lane. `streak` counts the interactive jobs taken while a batch job
-- waited. Only a job taken as the batch lane's share resets it, because any other batch job may be
-- pre-empted before its first token.
local function take_next()
  if streak >= BATCH_SHARE_EVERY - 1 and take('batch', nil, true) then
    streak = 0
    return true
  end
  if not take('interactive') then return take('batch') end
  streak = streak + redis.call('EXISTS', pool .. ':batch')
  return true
end

-- If the suspect is on its last try, take nothing else, so that another job's crash is not blamed
-- on it.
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
  last_claim = cmsgpack.pack({ fence = fence, streak = streak, taken = taken })
  redis.call('SET', last_claim_key, last_claim, 'PX', lease + LAST_CLAIM_GRACE)
end
return lease_and_reply(taken)
