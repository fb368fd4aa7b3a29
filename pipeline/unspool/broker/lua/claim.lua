-- Lease waiting jobs on one shard to a worker. choice.lua decides which jobs those are.
--
-- Every worker calls this on every shard at least once a tick, even with no free slot. A call:
--
-- 1. Registers the worker as alive, unless it is being drained.
-- 2. Returns the jobs of the worker's last claim again, if that reply was lost.
-- 3. Queues again the jobs whose leases expired no later than `requeue_up_to`.
-- 4. Takes up to `free` jobs, and then up to `preemptible` more from the interactive lane. The
--    worker will pre-empt batch jobs to make room for those.
-- 5. Says what the worker would get next, so that it knows when to call again.
--
-- Returns {now, {job...}, backlog}: see `Claimed` in store/worker_scripts.py. Times are in ms.
local role, pool, name, version, affinity_wait, fence, lease, requeue_up_to,
  free, preemptible, takes_suspect, held, slots, has_room = unpack(ARGV)
pool, lease, requeue_up_to = base .. pool, lease + 0, math.min(requeue_up_to + 0, now)
free, preemptible, held, slots = free + 0, preemptible + 0, held + 0, slots + 0
takes_suspect, has_room = takes_suspect == '1', has_room == '1'

local PREEMPT_AFTER = 100 -- ms that a job waits for a free slot anywhere, before it pre-empts
local DEFER_FOR = 100 -- ms that a job waits for a less loaded worker, before any may take it
local RETRY_DEFERRED = 20 -- ms; that worker may be dead or busy by now
local LOAD_SLACK = 1.05 -- a worker's load may exceed the lowest load by this factor
local REGISTRY_TTL = 2000 -- ms; workers call at least five times as often
local STREAK_TTL = 24 * 3600 * 1000
local MAX_BYTES = 16 * 2 ^ 20 -- a claim takes no more jobs once their bodies exceed this
local MAX_PASSED_BYTES = 2 ^ 18 -- a larger body and plan are left out of the reply
local LAST_CLAIM_GRACE = 120000 -- ms; longer than a worker waits for Redis

local leases, loads, registry = pool .. ':leases', pool .. ':loads', pool .. ':workers'
local streak = tonumber(redis.call('GET', pool .. ':streak') or 0)
local worker = {
  role = role, pool = pool, name = name, registry = registry, streak = streak,
  version_tag = version_tag(version), affinity_wait = affinity_wait + 0,
}
local is_draining = redis.call('EXISTS', base .. 'draining:' .. name) == 1

-- A draining generator still takes the begun jobs of its version, such as those that it pre-empted,
-- if no other generator can. They would otherwise fail with `model_changed`.
local function must_finish_pinned_jobs()
  if redis.call('EXISTS', pool .. ':pinned' .. worker.version_tag) == 0 then return false end
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', registry, now, '+inf')) do
    local announcement = redis.call('GET', base .. 'worker:' .. other)
    if announcement and cjson.decode(announcement).model_version == version
      and redis.call('EXISTS', base .. 'draining:' .. other) == 0 then
      return false
    end
  end
  return true
end

local function register()
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', registry, 0, now)) do
    redis.call('ZREM', registry, gone)
    redis.call('ZREM', loads, gone)
  end
  redis.call('ZREM', loads, name)
  if is_draining then return redis.call('ZREM', registry, name) end
  redis.call('ZADD', registry, now + math.min(lease, REGISTRY_TTL), name)
  redis.call('PEXPIRE', registry, REGISTRY_TTL)
end

local function requeue_expired()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, requeue_up_to, 'LIMIT', 0, 1000)) do
    if redis.call('EXISTS', job_key(id)) == 1 then
      local was_held = redis.call('HEXISTS', job_key(id), role .. '_fence') == 1
      requeue(role, id, was_held and SILENT)
    else -- Redis has evicted the job, and with it the name of its tenant
      redis.call('DEL', tokens_key(id), events_key(id))
      redis.call('ZREM', leases, id)
      for _, tenant in ipairs(redis.call('HKEYS', base .. 'tenant_bytes')) do
        if redis.call('SREM', tenant_key(tenant, 'running'), id) == 1 then unblock_tenant(tenant) end
      end
    end
  end
end

-- How long ago the job was first queued for this role.
local function waited(job)
  if role == 'generator' then return now - job.submitted end
  return now - (redis.call('HGET', job_key(job.id), 'started') or job.ended or now)
end

local function deaths_of(id) return tonumber(redis.call('HGET', job_key(id), role .. '_deaths') or 0) end

local function may_preempt(job)
  if not job then return false end
  local early_by = PREEMPT_AFTER - waited(job)
  if early_by > 0 and preemptible > 0 then retry_in(worker, early_by) end
  return early_by <= 0
end

-- Returns the jobs taken, each as {id, 1 if it is the batch lane's share}, and whether a job was
-- left for a less loaded worker. A worker's load is the share of its slots that is in use.
local function take_jobs()
  local lightest = redis.call('ZRANGE', loads, 0, 0, 'WITHSCORES')[2]
  local fair_share = lightest and math.floor(lightest * slots * LOAD_SLACK) + 1 - held or math.huge
  local taken, bytes = {}, 0
  while #taken < free + preemptible and bytes <= MAX_BYTES do
    local job, interactive = choose_job(worker, takes_suspect)
    local preempts = #taken >= free
    if preempts then job = may_preempt(interactive) and interactive end
    if not job then break end
    local is_for_anyone = job.preferred ~= name and not job.is_suspect
    -- An urgent turn does not wait for its generator, but gives it this one chance.
    local is_anothers = job.is_urgent and job.preferred and worker.affinity_wait > 0
    if (#taken >= fair_share or is_anothers) and is_for_anyone and waited(job) < DEFER_FOR then
      retry_in(worker, RETRY_DEFERRED)
      return taken, true
    end

    -- Only a job taken as the batch lane's share ends a streak, because any other batch job may be
    -- pre-empted before its first token.
    if job.is_batch_share then
      worker.streak = 0
    elseif job == interactive then
      worker.streak = worker.streak + (preempts and 1 or redis.call('EXISTS', pool .. ':batch'))
    end
    give_to_worker(role, job, name, version, fence)
    taken[#taken + 1] = { job.id, job.is_batch_share and 1 or 0 }
    bytes = bytes + length_of(job)
    -- On a suspect's last try, take nothing else, so that another job's crash is not blamed on it.
    if job.is_suspect and deaths_of(job.id) >= MAX_DEATHS - 1 then break end
    takes_suspect = takes_suspect and not job.is_suspect
  end
  return taken, false
end

-- See `Backlog` in store/worker_scripts.py.
local function backlog(has_none_now)
  local job, interactive
  if not has_none_now then job, interactive = choose_job(worker, true) end
  local has_suspect = job and job.is_suspect
  if has_suspect or (interactive and interactive.is_suspect) then
    job, interactive = choose_job(worker, false)
  end
  return {
    interactive and 2 or job and 1 or 0,
    job and job.prefers_another and LEAD_IN_WAITS * worker.affinity_wait or 0,
    may_preempt(interactive) and 1 or 0,
    has_suspect and 1 or 0,
    worker.retry_in or 0,
    redis.call('ZCARD', registry),
    is_draining and 1 or 0,
    worker.only_pinned and 1 or 0,
  }
end

-- Start the leases of the jobs in `taken`, and describe them. A job is left out if it no longer has
-- this fence, which can happen when a claim is repeated.
local function lease_and_describe(taken)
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
      local fields = redis.call('HMGET', job, is_small and 'body' or '', 'seed', 'lane', 'turn',
        is_small and role == 'generator' and 'plan' or '',
        role == 'parser' and 'parser_verdict' or '', role .. '_lost')
      local deaths = deaths_of(id)
      jobs[#jobs + 1] = {
        id, is_batch_share, deaths >= SUSPECT_DEATHS and 1 or 0, deaths >= MAX_DEATHS - 1 and 1 or 0,
        redis.call('XLEN', stream_of(role, id)), unpack(fields),
      }
      redis.call('ZADD', leases, now + lease, id)
    end
  end
  return jobs
end

register()
worker.only_pinned = is_draining and must_finish_pinned_jobs()
local takes_nothing = is_draining and not worker.only_pinned
if is_draining then preemptible, has_room = 0, false end

-- The worker's last claim is kept, in case its reply was lost. A worker changes its fence only
-- after it gets a reply. So the same fence means that it needs that reply again, and a new fence
-- means that the record can be deleted.
local last_claim_key = base .. 'claim:' .. name
local last_claim = redis.call('GET', last_claim_key)
last_claim = last_claim and cmsgpack.unpack(last_claim)
if last_claim and last_claim.fence == fence then
  return { now, lease_and_describe(last_claim.taken), backlog(takes_nothing) }
end
if last_claim then redis.call('DEL', last_claim_key) end
if takes_nothing then return { now, {}, backlog(true) } end

requeue_expired()
local taken, has_deferred = take_jobs()

if worker.streak ~= streak then redis.call('SET', pool .. ':streak', worker.streak, 'PX', STREAK_TTL) end
if has_room then
  redis.call('ZADD', loads, (held + #taken) / slots, name)
  redis.call('PEXPIRE', loads, REGISTRY_TTL)
end
if #taken > 0 then
  last_claim = cmsgpack.pack({ fence = fence, taken = taken })
  redis.call('SET', last_claim_key, last_claim, 'PX', lease + LAST_CLAIM_GRACE)
end
return { now, lease_and_describe(taken), backlog(has_deferred) }
