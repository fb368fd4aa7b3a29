-- The index of jobs, which list.lua reads.
--
-- Jobs are split into one sorted set for each combination of lane, state and model, scored by
-- submission time. A page merges the newest jobs of the sets that match its filters, so it never
-- steps over jobs that do not match. Each tenant has its own sets, and the scope '*' has the jobs of
-- all named tenants once more. The key `index:SCOPE` lists the sets that a scope has.

local INDEX_EXPIRY = base .. 'index_expiry'

local function index_key(scope, part) return base .. 'index:' .. scope .. (part and ':' .. part or '') end

local function scopes_of(tenant) return tenant == '' and { '' } or { tenant, '*' } end

-- The entry is named by its score, so that a later job with the same id keeps its own.
local function remove_from_index(scope, part, id, order)
  local set = index_key(scope, part)
  if tonumber(redis.call('ZSCORE', set, id)) ~= tonumber(order) then return end
  redis.call('ZREM', set, id)
  if redis.call('EXISTS', set) == 0 then redis.call('SREM', index_key(scope), part) end
end

-- Every change of a job's `state` goes through here.
local function set_state(job, state)
  local part = job.lane .. '|' .. state .. '|' .. job.model
  if part == job.listed_as then return end
  for _, scope in ipairs(scopes_of(job.tenant)) do
    if job.listed_as then remove_from_index(scope, job.listed_as, job.id, job.order) end
    redis.call('ZADD', index_key(scope, part), job.order, job.id)
    redis.call('SADD', index_key(scope), part)
  end
  job.listed_as = part
  redis.call('HSET', job_key(job.id), 'state', state, 'listed_as', part)
end

-- What `forget_job` needs to know of an ended job. Its hash has expired by then.
local function remains_of(job)
  local size = redis.call('HGET', job_key(job.id), 'size')
  return table.concat({ job.id, job.order, job.tenant, size, job.listed_as }, ' ')
end

local function expire_from_index(job, expiry)
  redis.call('ZADD', INDEX_EXPIRY, expiry, remains_of(job))
end

local function forget_job(remains)
  if redis.call('ZREM', INDEX_EXPIRY, remains) == 0 then return end
  local id, order, tenant, size, part = remains:match('^(%S+) (%S+) (%S*) (%S+) (.*)$')
  for _, scope in ipairs(scopes_of(tenant)) do remove_from_index(scope, part, id, order) end
  add_tenant_bytes(tenant, 0 - size)
end

-- Returns whether more are left.
local function forget_expired_jobs()
  local expired = redis.call('ZRANGEBYSCORE', INDEX_EXPIRY, 0, now, 'LIMIT', 0, 500)
  for _, remains in ipairs(expired) do forget_job(remains) end
  return #expired == 500
end
