-- Where jobs wait for a generator. choice.lua reads these keys, and this file writes them.
--
-- Each lane of a pool has one queue for each kind of job: `new`, `interrupted` and `suspect`. A job
-- that only one model version may continue waits in a queue of that version, such as
-- `interrupted@VERSION`. For a queue Q:
--
-- Q                      its tenants, by their `served` scores (see tenants.lua)
-- Q/TENANT               the tenant's jobs that wait for no particular generator
-- Q/TENANT/preferring    those that do
-- Q/TENANT/for/WORKER    those again, by the generator that they prefer
--
-- In the last three, a job's score is its priority, and its member is its submission time and then
-- its id. Redis sorts equal scores by member, so each set is in order of priority and then age.
--
-- The lane's own key, POOL:LANE, lists all of its waiting jobs by age, for counting them.

local ORDER_DIGITS = 16 -- of a submission time in microseconds

-- A version can be any text, so keys hold a digest of it.
local function version_tag(version) return '@' .. redis.sha1hex(version):sub(1, 16) end

local function tenant_jobs(queue, tenant) return queue .. '/' .. tenant end

local function count_waiting(queue, tenant)
  local jobs = tenant_jobs(queue, tenant)
  return redis.call('ZCARD', jobs) + redis.call('ZCARD', jobs .. '/preferring')
end

local function sets_of(job)
  local jobs = tenant_jobs(job.queue, job.tenant)
  if not job.preferred or job.is_urgent then return { jobs } end
  return { jobs .. '/preferring', jobs .. '/for/' .. job.preferred }
end

-- With a `version`, only generators of that version can take the job. announce.lua fails such jobs
-- when their version has left, and finds them in the `pinned` sets.
local function add_to_queue(job, kind, version)
  local tag = version and version_tag(version) or ''
  job.queue = lane_key(job) .. ':' .. kind .. tag
  redis.call('HSET', job_key(job.id), 'queue', job.queue)
  for _, set in ipairs(sets_of(job)) do redis.call('ZADD', set, job.priority, job.order .. job.id) end
  redis.call('ZADD', lane_key(job), job.order, job.id)
  add_tenant(job.queue, job.tenant)
  if job.tenant ~= '' then redis.call('SADD', tenant_key(job.tenant, 'queued'), job.id) end
  if version then
    redis.call('HSET', job.pool .. ':pinned', tag, version)
    redis.call('SADD', job.pool .. ':pinned' .. tag, job.id)
  end
end

local function drop_tenant_if_empty(queue, tenant)
  if count_waiting(queue, tenant) > 0 then return end
  redis.call('ZREM', queue, tenant)
  redis.call('SREM', tenant_key(tenant, 'blocked'), queue)
end

local function remove_from_queue(job)
  if not job.queue then return end
  for _, set in ipairs(sets_of(job)) do redis.call('ZREM', set, job.order .. job.id) end
  redis.call('ZREM', lane_key(job), job.id)
  drop_tenant_if_empty(job.queue, job.tenant)
  if job.tenant ~= '' then redis.call('SREM', tenant_key(job.tenant, 'queued'), job.id) end
  local tag = job.queue:match('@%x+$')
  if tag then
    local pinned = job.pool .. ':pinned'
    redis.call('SREM', pinned .. tag, job.id)
    if redis.call('EXISTS', pinned .. tag) == 0 then redis.call('HDEL', pinned, tag) end
  end
  redis.call('HDEL', job_key(job.id), 'queue', 'preferred')
  job.queue, job.preferred = false, false
end
