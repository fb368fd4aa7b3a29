-- Prepended to the scripts that decide whether there is room for new jobs. Needs tenants.lua,
-- index.lua and queues.lua.

-- Even with no jobs, Redis uses memory for scripts, connections and unspool's permanent keys. That
-- is estimated as this fraction of a lane's memory, after subtracting what an empty server uses. A
-- request that needs more than the remainder can never fit, however long it waits.
local OVERHEAD = 0.25

-- Returns Redis's maxmemory, the memory in use, and the memory of an empty server. A managed
-- service may not report them. Then maxmemory is 0, and no memory limit is applied.
local function memory_figures()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return 0 end
  local function field(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) or 0 end
  -- Buffers are not counted. They keep their size after a large command, and could make a server
  -- with no jobs look full.
  local buffers = field('mem_not_counted_for_evict') + field('mem_clients_normal')
  local empty = field('used_memory_startup')
  return field('maxmemory'), math.max(field('used_memory') - buffers, empty), empty
end

-- One tenant's jobs can fill Redis up to a lane's limit. So that this does not lock the others out,
-- a tenant that uses under SMALL_TENANT of maxmemory may also use HEADROOM of what lies above it.
local SMALL_TENANT, HEADROOM = 0.02, 0.25
local MAX_INDEX_SETS = 200 -- a tenant with this many may submit only to models that have a generator

-- What may be filling Redis, for the refusal's message: how many results are unread, the group that
-- keeps the most memory, and how much that is. A tenant learns the name only of its own group.
local function memory_users(tenant, shards)
  local group, bytes = unpack(redis.call('ZRANGE', base .. 'groups:bytes', -1, -1, 'WITHSCORES'))
  local owner = group and group:match('^[^:]*')
  local is_shown = group and (tenant == '' or owner == tenant)
  return redis.call('ZCARD', base .. 'unread') * shards, is_shown and group or '', (bytes or 0) * shards
end

-- Returns {cause, limit} if a pool's lane has no room for `jobs` more jobs of a tenant, which need
-- `bytes` in total. Returns nil if it has. A gateway sends the tenant's `policy` along, and other
-- producers send '-' to use the stored one. The last two arguments are defaults, which apply if the
-- deployment has not set its own limits.
local function refusal(pool, lane, tenant, policy, jobs, bytes, shards, max_queued, max_memory_percent)
  if policy ~= '-' then set_policy(tenant, policy) end
  policy, jobs, bytes = policy_of(tenant), jobs + 0, bytes + 0
  max_queued = setting('max_queued_' .. lane, max_queued)
  max_memory_percent = setting('max_memory_percent_' .. lane, max_memory_percent)
  local maxmemory, used, empty = memory_figures()
  local share = maxmemory * max_memory_percent / 100

  local room = math.floor((share - (empty or 0)) * (1 - OVERHEAD))
  if maxmemory > 0 and room > 0 and bytes > room then return { 'too_large', room } end
  if max_queued > 0 and jobs > max_queued then return { 'too_many', max_queued } end

  -- The lane's limit is for each tenant, or one tenant's backlog would get the others refused.
  local jobs_here = math.ceil(jobs / shards)
  local queued = count_waiting(base .. pool .. ':' .. lane .. ':new', tenant)
  if queued + jobs_here > math.ceil(max_queued / shards) then return { 'queue', max_queued } end
  if policy.max_queued then
    queued = redis.call('SCARD', tenant_key(tenant, 'queued'))
    if queued + jobs_here > policy.max_queued then return { 'quota', policy.max_queued_in_all } end
  end

  -- A job may name any model, and each name makes every page of jobs slower (see index.lua).
  if tenant ~= '' and redis.call('SCARD', index_key(tenant)) >= MAX_INDEX_SETS
    and redis.call('EXISTS', base .. pool .. ':workers') == 0 then
    return { 'models', MAX_INDEX_SETS }
  end

  if maxmemory == 0 then return nil end
  local own_bytes = (redis.call('HGET', base .. 'tenant_bytes', tenant) or 0) * shards + bytes
  if tenant ~= '' and own_bytes < maxmemory * SMALL_TENANT then
    share = share + (maxmemory - share) * HEADROOM
  end
  -- Accepted jobs still need memory for their output. So new jobs are refused well below maxmemory,
  -- and the bytes reserved for that output count as used.
  local reserved = (redis.call('GET', base .. 'reserved') or 0) * shards
  if used + reserved + bytes > share then
    return { 'memory', max_memory_percent, share, memory_users(tenant, shards) }
  end
end
