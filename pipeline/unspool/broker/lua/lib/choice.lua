-- Which job a free slot gets. Each rule decides only among the jobs that the rules above it left.
--
-- 1. Eligible: the job's model is the generator's. A begun job needs the version that began it. Its
--    tenant is under `max_running`.
-- 2. Lane: interactive first. While both lanes wait, every tenth start is a batch job's.
-- 3. Interrupted jobs before new ones.
-- 4. Tenant: the one that has been served the fewest tokens for its weight.
-- 5. Priority, lower first.
-- 6. Age, except that a job prefers the generator that had its previous turn, within bounded waits.
--
-- Rule 1 is in the keys: a worker reads only its own pool, and the queues of its own version.
-- Lua needs a function to be defined before its use, so the rules follow from the last to the first.
-- Choosing does not claim the job. `worker` is the table that claim.lua makes of its arguments.

local BATCH_SHARE_EVERY = 10
-- Once a job's affinity wait is over, any generator may take it. But to all except the preferred
-- one, it counts as this many affinity waits younger than it is. In an overload every job waits that
-- long, so affinity would otherwise be lost just when it matters most.
local LEAD_IN_WAITS = 6
-- A short prompt is cheap to prefill again, so it waits for only a part of the affinity wait.
local BYTES_FOR_A_FULL_WAIT, SHORTEST_WAIT = 16384, 0.05
local MAX_TENANTS_PASSED = 64 -- tenants skipped in a queue because their jobs wait for other generators

-- Note that a job which the worker cannot take now may be free for it in `ms`.
local function retry_in(worker, ms)
  worker.retry_in = math.min(worker.retry_in or math.huge, math.ceil(ms))
end

-- The first job of one of a tenant's sets. An entry whose job Redis has evicted, or that ended
-- without leaving the queue, is removed on the way.
local function first_job(set, queue, tenant)
  while true do
    local member = redis.call('ZRANGE', set, 0, 0)[1]
    if not member then return nil end
    local id = member:sub(ORDER_DIGITS + 1)
    local job = job_of(id)
    if job and job.order .. id == member and job.queue == queue and not job.ended then
      job.age = now - job.submitted
      return job
    end
    if job and job.ended then remove_from_queue(job) end
    redis.call('ZREM', set, member)
    if not job then
      redis.call('DEL', tokens_key(id), events_key(id))
      redis.call('ZREM', queue:match('^(.*):'), id)
      redis.call('SREM', tenant_key(tenant, 'queued'), id)
    end
  end
end

-- Rules 4 to 6, between two jobs. Either may be nil.
local function better(a, b)
  if not (a and b) then return a or b end
  if a.served ~= b.served then return a.served < b.served and a or b end
  if a.priority ~= b.priority then return a.priority < b.priority and a or b end
  if a.age ~= b.age then return a.age > b.age and a or b end
  return a.order < b.order and a or b
end

-- Rule 6, for a job that prefers some generator: nil while it still waits for another one.
local function unless_it_waits(worker, job)
  if not job or job.preferred == worker.name or worker.affinity_wait == 0 then return job end
  if not redis.call('ZSCORE', worker.registry, job.preferred) then return job end -- it has gone
  local size = length_of(job) / BYTES_FOR_A_FULL_WAIT
  local wait = worker.affinity_wait * math.max(math.min(size, 1), SHORTEST_WAIT)
  if job.age < wait then return retry_in(worker, wait - job.age) end
  job.age, job.prefers_another = job.age - LEAD_IN_WAITS * worker.affinity_wait, true
  return job
end

-- Rules 5 and 6.
local function best_of_tenant(worker, queue, tenant)
  local jobs = tenant_jobs(queue, tenant)
  local best = first_job(jobs, queue, tenant)
  local preferring = first_job(jobs .. '/preferring', queue, tenant)
  if preferring then
    best = better(best, first_job(jobs .. '/for/' .. worker.name, queue, tenant))
    best = better(best, unless_it_waits(worker, preferring))
  end
  return best
end

-- Rule 4, and the quota of rule 1.
local empty_queues = {} -- nothing is queued while a claim chooses, so they stay empty
local function best_in_queue(worker, queue)
  if empty_queues[queue] then return nil end
  local passed = 0
  while passed < MAX_TENANTS_PASSED do
    local tenant, served = unpack(redis.call('ZRANGE', queue, passed, passed, 'WITHSCORES'))
    if not tenant then
      empty_queues[queue] = passed == 0
      return nil
    end
    if is_at_max_running(tenant) then
      block_tenant(queue, tenant)
    else
      local job = best_of_tenant(worker, queue, tenant)
      if job then
        job.served = tonumber(served)
        return job
      end
      drop_tenant_if_empty(queue, tenant)
      if redis.call('ZSCORE', queue, tenant) then passed = passed + 1 end
    end
  end
end

-- Rule 3. Suspects are interrupted jobs too, for a worker that has room for one.
local function best_for_generator(worker, lane, takes_suspect)
  lane = worker.pool .. ':' .. lane
  if redis.call('EXISTS', lane) == 0 then return nil end
  local function best_of_kind(kind)
    local queue = lane .. ':' .. kind
    local pinned = best_in_queue(worker, queue .. worker.version_tag)
    if worker.only_pinned then return pinned end
    return better(best_in_queue(worker, queue), pinned)
  end
  local suspect = takes_suspect and best_of_kind('suspect')
  if suspect then suspect.is_suspect = true end
  local begun = suspect or best_of_kind('interrupted')
  if begun or worker.only_pinned then return begun end
  return best_in_queue(worker, lane .. ':new')
end

-- A parser has thousands of slots, and holds only jobs that a generator has already been given. So
-- rules 3 to 6 do not apply to it, and it takes the oldest job of a lane.
local function best_for_parser(worker, lane, takes_suspect)
  local sets = takes_suspect and lane == 'interactive' and { 'suspects', lane } or { lane }
  for _, name in ipairs(sets) do
    local set = worker.pool .. ':' .. name
    local id = redis.call('ZRANGE', set, 0, 0)[1]
    while id and redis.call('EXISTS', job_key(id)) == 0 do -- Redis has evicted it
      redis.call('DEL', tokens_key(id), events_key(id))
      redis.call('ZREM', set, id)
      id = redis.call('ZRANGE', set, 0, 0)[1]
    end
    if id then
      local job = job_of(id)
      job.is_suspect = name == 'suspects'
      return job
    end
  end
end

-- Rule 2. `worker.streak` is how many interactive jobs have started while a batch job waited.
-- Returns the job, and the best job of the interactive lane, which may be the same one.
local function choose_job(worker, takes_suspect)
  local best_in_lane = worker.role == 'parser' and best_for_parser or best_for_generator
  local interactive = best_in_lane(worker, 'interactive', takes_suspect)
  local is_batch_turn = worker.streak >= BATCH_SHARE_EVERY - 1
  if interactive and not is_batch_turn then return interactive, interactive end
  local batch = best_in_lane(worker, 'batch', takes_suspect)
  if batch then batch.is_batch_share = is_batch_turn end
  return batch or interactive, interactive
end
