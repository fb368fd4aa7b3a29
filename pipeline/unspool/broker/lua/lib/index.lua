-- The index of jobs, which list.lua reads.
--
-- Jobs are split into one sorted set for each combination of lane, state and model, scored by
-- submission time. A page merges the newest jobs of the sets that match its filters, so it never
-- steps over jobs that do not match. Each tenant has its own sets, and the scope '*' has the jobs of
-- all named tenants once more. The key `index:SCOPE` lists the sets that a scope has.

local function index_key(scope, part) return base .. 'index:' .. scope .. (part and ':' .. part or '') end

local function scopes_of(tenant) return tenant == '' and { '' } or { tenant, '*' } end

-- The entry is removed only if its score is `order`, because a later job may have the same id.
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
