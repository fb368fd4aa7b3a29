-- Prepended to the scripts that decide whether there is room for new jobs. Needs lifecycle.lua.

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

-- Returns {cause, limit} if a pool's lane has no room for `jobs` more jobs, which need `bytes` in
-- total. Returns nil if it has. The last two arguments are defaults, which apply if the deployment
-- has not set its own limits.
local function refusal(pool, lane, jobs, bytes, shards, max_queued, max_memory_percent)
  max_queued = setting('max_queued_' .. lane, max_queued)
  max_memory_percent = setting('max_memory_percent_' .. lane, max_memory_percent)
  local maxmemory, used, empty = memory_figures()
  local share = maxmemory * max_memory_percent / 100

  local room = math.floor((share - (empty or 0)) * (1 - OVERHEAD))
  if maxmemory > 0 and room > 0 and bytes + 0 > room then return { 'too_large', room } end
  if max_queued > 0 and jobs + 0 > max_queued then return { 'too_many', max_queued } end

  local queued = redis.call('ZCARD', base .. pool .. ':' .. lane)
  if queued + math.ceil(jobs / shards) > math.ceil(max_queued / shards) then
    return { 'queue', max_queued }
  end
  -- Accepted jobs still need memory for their output. So new jobs are refused well below maxmemory,
  -- and the bytes reserved for that output count as used.
  local reserved = (redis.call('GET', base .. 'reserved') or 0) * shards
  if maxmemory > 0 and used + reserved + bytes > share then
    return { 'memory', max_memory_percent }
  end
end
