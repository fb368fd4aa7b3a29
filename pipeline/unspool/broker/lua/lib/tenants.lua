-- Tenants: their quotas, and their shares of a model's generators. Jobs that have no tenant are
-- treated as one more, with the name '' and no quotas.
--
-- In each lane of each pool, a tenant has a `served` score: the tokens that it has been given,
-- divided by its weight. The waiting tenant with the lowest score goes next. A job's tokens are
-- known only at its end, and until then one tenant could take every slot. So a job is charged an
-- estimate when it starts, and the difference is settled when it ends.
--
-- The lane's `clock` is the score at which its latest job started. A tenant that begins to wait is
-- raised to the clock, so that it gains nothing from having been idle. Tokens that it gets while no
-- other tenant waits do not count against it later.

local SHARE_TTL = 3600000 -- ms after which the scores of an idle lane are forgotten
local BYTES_PER_TOKEN, USUAL_ANSWER = 4, 256 -- for the estimate of a tenant's first job
local NEWEST_JOB_WEIGHT = 0.25 -- in the running averages of a tenant's jobs
local TENANT_COUNTERS = { -- see `count_job` in emit.lua
  'jobs|finished', 'jobs|failed', 'jobs|cancelled', 'tokens|prompt', 'tokens|completion',
}

local function tenant_key(tenant, name) return base .. 'tenant:' .. tenant .. ':' .. name end
local function lane_key(job) return job.pool .. ':' .. job.lane end
local function share_key(lane, tenant) return lane .. ':share:' .. tenant end

-- See `TenantPolicy` in store/settings.py. The quotas here are this shard's part of them.
local function policy_of(tenant)
  local stored = tenant ~= '' and redis.call('HGET', base .. 'tenants', tenant)
  return stored and cjson.decode(stored) or { weight = 1 }
end

local function is_at_max_running(tenant)
  local limit = policy_of(tenant).max_running
  return limit ~= nil and redis.call('SCARD', tenant_key(tenant, 'running')) >= limit
end

-- Add a tenant to a queue, which is a sorted set of tenants, unless it is there already.
local function add_tenant(queue, tenant)
  if redis.call('ZSCORE', queue, tenant) then return end
  local lane = queue:match('^(.*):')
  local share = share_key(lane, tenant)
  local lane_clock = redis.call('GET', lane .. ':clock')
    or redis.call('ZRANGE', lane .. ':new', 0, 0, 'WITHSCORES')[2]
  local served = tonumber(redis.call('HGET', share, 'served') or 0)
  lane_clock = tonumber(lane_clock or 0)
  if served < lane_clock then redis.call('HDEL', share, 'credit') end
  redis.call('ZADD', queue, math.max(served, lane_clock), tenant)
end

-- Take a tenant that is at `max_running` out of a queue, so that claims need not step over it.
local function block_tenant(queue, tenant)
  redis.call('ZREM', queue, tenant)
  redis.call('SADD', tenant_key(tenant, 'blocked'), queue)
end

local function unblock_tenant(tenant)
  local blocked = tenant_key(tenant, 'blocked')
  if redis.call('EXISTS', blocked) == 0 or is_at_max_running(tenant) then return end
  for _, queue in ipairs(redis.call('SMEMBERS', blocked)) do
    add_tenant(queue, tenant)
    wake(queue:match('^(.*):.*:') .. ':bell')
  end
  redis.call('DEL', blocked)
end

-- Reset a tenant's score to the clock, in each lane where it has recently competed with others.
local function reset_scores(tenant)
  for _, lane in ipairs(redis.call('SMEMBERS', tenant_key(tenant, 'lanes'))) do
    redis.call('HDEL', share_key(lane, tenant), 'served', 'credit')
    redis.call('ZADD', lane .. ':new', 'XX', redis.call('GET', lane .. ':clock') or 0, tenant)
  end
end

-- `policy` is JSON, or '' for the default one.
local function set_policy(tenant, policy)
  if (redis.call('HGET', base .. 'tenants', tenant) or '') == policy then return end
  local old_weight = policy_of(tenant).weight
  if policy == '' then
    redis.call('HDEL', base .. 'tenants', tenant)
  else
    redis.call('HSET', base .. 'tenants', tenant, policy)
  end
  if policy_of(tenant).weight > old_weight then reset_scores(tenant) end
  unblock_tenant(tenant)
end

local function others_wait(lane, tenant)
  local queue = lane .. ':new'
  return redis.call('ZCARD', queue) > (redis.call('ZSCORE', queue, tenant) and 1 or 0)
end

-- Store a tenant's score, and the other `fields` of its share.
local function set_served(job, served, ...)
  local lane = lane_key(job)
  local share = share_key(lane, job.tenant)
  redis.call('HSET', share, 'served', served, ...)
  redis.call('ZADD', lane .. ':new', 'XX', served, job.tenant)
  redis.call('PEXPIRE', share, SHARE_TTL)
  redis.call('PEXPIRE', lane .. ':clock', SHARE_TTL)
end

-- Charge a new job's estimate as it starts. `job.served` is the score at which it was chosen.
local function charge_estimate(job)
  local lane, tenant, key = lane_key(job), job.tenant, job_key(job.id)
  local tokens_per_byte, answer, credit =
    unpack(redis.call('HMGET', share_key(lane, tenant), 'tokens_per_byte', 'answer', 'credit'))
  local estimate = length_of(job) * (tokens_per_byte or 1 / BYTES_PER_TOKEN)
    + (answer or USUAL_ANSWER)
  local is_contended, weight = others_wait(lane, tenant), policy_of(tenant).weight
  credit = is_contended and tonumber(credit) or 0
  local due = math.max(estimate - credit, 1) -- every start counts, or the clock could stand still
  local served = job.served + due / weight
  -- While only one tenant waits, the clock follows its score, and so passes the scores of idle
  -- tenants. It stays one token below, so that the next tenant to arrive goes first.
  local lane_clock = is_contended and job.served or served - 1 / weight
  redis.call('SET', lane .. ':clock', math.max(redis.call('GET', lane .. ':clock') or 0, lane_clock))
  set_served(job, served, 'credit', math.max(credit + due - estimate, 0))
  if not is_contended then return end
  redis.call('HSET', key, 'estimate', estimate)
  redis.call('SADD', tenant_key(tenant, 'lanes'), lane)
  redis.call('PEXPIRE', tenant_key(tenant, 'lanes'), SHARE_TTL)
end

local function running_average(average, newest)
  return average and average + (newest - average) * NEWEST_JOB_WEIGHT or newest
end

-- Correct the tenant's score by the difference between an ended job's tokens and its estimate. If the
-- estimate was too high, the score falls to no less than one token above the clock, so that a tenant
-- that has just arrived still goes first. The remainder is `credit`, which lowers its next charges.
local function charge_rest(job, prompt_tokens, completion_tokens)
  local lane, tenant, key = lane_key(job), job.tenant, job_key(job.id)
  local share, estimate = share_key(lane, tenant), redis.call('HGET', key, 'estimate')
  local tokens_per_byte, answer, served, credit =
    unpack(redis.call('HMGET', share, 'tokens_per_byte', 'answer', 'served', 'credit'))
  if prompt_tokens > 0 then
    redis.call('HSET', share, 'answer', running_average(answer, completion_tokens), 'tokens_per_byte',
      running_average(tokens_per_byte, prompt_tokens / length_of(job)))
    redis.call('PEXPIRE', share, SHARE_TTL)
  end
  if not (estimate and others_wait(lane, tenant)) then return end
  local weight = policy_of(tenant).weight
  served = math.max(served or 0, redis.call('ZSCORE', lane .. ':new', tenant) or 0)
  local settled = served + (prompt_tokens + completion_tokens - estimate - (credit or 0)) / weight
  local lowest = math.min(served, (redis.call('GET', lane .. ':clock') or 0) + 1 / weight)
  set_served(job, math.max(settled, lowest), 'credit', math.max(lowest - settled, 0) * weight)
end

-- Track how many bytes a tenant's jobs take on this shard. The fields of that hash are also the
-- list of tenants that have jobs.
local function add_tenant_bytes(tenant, bytes)
  if tenant ~= '' and redis.call('HINCRBY', base .. 'tenant_bytes', tenant, bytes) <= 0 then
    redis.call('HDEL', base .. 'tenant_bytes', tenant)
  end
end
