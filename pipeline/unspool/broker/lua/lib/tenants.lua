-- Tenants: their quotas, and their shares of a model's generators. Jobs that have no tenant are
-- treated as one more, with the name '' and no quotas.
--
-- In each lane of each pool, a tenant has a `served` score: the tokens that it has been given,
-- divided by its weight. The waiting tenant with the lowest score goes next. A job's tokens are
-- known only at its end, and until then one tenant could take every slot. So a job is charged an
-- estimate when it starts, and the difference is settled when it ends.
--
-- The lane's `clock` is the score at which its latest job started. A tenant that begins to wait is
-- raised to the clock, so that time spent idle earns it nothing.

local SHARE_TTL = 3600000 -- ms after which the scores of an idle lane are forgotten
local BYTES_PER_TOKEN, USUAL_ANSWER = 4, 256 -- for the estimate of a tenant's first job
local NEWEST_JOB_WEIGHT = 0.25 -- in the running average of a tenant's tokens per job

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
  local served = math.max(tonumber(redis.call('HGET', share, 'served') or 0), lane_clock or 0)
  redis.call('ZADD', queue, served, tenant)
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

-- `policy` is JSON, or '' for the default one.
local function set_policy(tenant, policy)
  if (redis.call('HGET', base .. 'tenants', tenant) or '') == policy then return end
  if policy == '' then
    redis.call('HDEL', base .. 'tenants', tenant)
  else
    redis.call('HSET', base .. 'tenants', tenant, policy)
  end
  unblock_tenant(tenant)
end

-- Raise a tenant's score by `tokens`, and store the other `fields` of its share.
local function charge(job, tokens, ...)
  local lane, tenant = lane_key(job), job.tenant
  local share = share_key(lane, tenant)
  local served = math.max(
    tonumber(redis.call('HGET', share, 'served') or 0),
    tonumber(redis.call('ZSCORE', lane .. ':new', tenant) or 0),
    job.served or 0
  ) + tokens / policy_of(tenant).weight
  redis.call('HSET', share, 'served', served, ...)
  redis.call('ZADD', lane .. ':new', 'XX', served, tenant)
  redis.call('PEXPIRE', share, SHARE_TTL)
  redis.call('PEXPIRE', lane .. ':clock', SHARE_TTL)
end

-- Charge a new job's estimate as it starts. `job.served` is the score at which it was chosen.
local function charge_estimate(job)
  local lane = lane_key(job)
  local usual, credit = unpack(redis.call('HMGET', share_key(lane, job.tenant), 'usual', 'credit'))
  local estimate = tonumber(usual)
    or redis.call('HSTRLEN', job_key(job.id), 'body') / BYTES_PER_TOKEN + USUAL_ANSWER
  credit = tonumber(credit) or 0
  local due = math.max(estimate - credit, 1) -- every start counts, or the clock could stand still
  local lane_clock = math.max(tonumber(redis.call('GET', lane .. ':clock') or 0), job.served)
  redis.call('SET', lane .. ':clock', lane_clock)
  redis.call('HSET', job_key(job.id), 'estimate', estimate)
  charge(job, due, 'credit', credit + due - estimate)
end

-- Settle an ended job's estimate against its real tokens. What was charged too much becomes credit
-- for the tenant's next jobs. Lowering its score instead could put it ahead of a newcomer.
local function charge_rest(job, tokens)
  local estimate = tonumber(redis.call('HGET', job_key(job.id), 'estimate'))
  if not estimate then return end
  local share = share_key(lane_key(job), job.tenant)
  local usual, credit = unpack(redis.call('HMGET', share, 'usual', 'credit'))
  usual = usual and usual + (tokens - usual) * NEWEST_JOB_WEIGHT or tokens
  local due = tokens - estimate - (credit or 0)
  charge(job, math.max(due, 0), 'usual', usual, 'credit', math.max(-due, 0))
end

-- Track how many bytes a tenant's jobs take on this shard. The fields of that hash are also the
-- list of tenants that have jobs.
local function add_tenant_bytes(tenant, bytes)
  if tenant ~= '' and redis.call('HINCRBY', base .. 'tenant_bytes', tenant, bytes) <= 0 then
    redis.call('HDEL', base .. 'tenant_bytes', tenant)
  end
end
