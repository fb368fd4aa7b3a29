-- Stands before the scripts that decide whether new jobs have room.

-- What no amount of waiting can free is taken to be the server's own memory and this share of the
-- rest: scripts, connections and unspool's lasting keys.
local OVERHEAD = 0.25

-- Redis's maxmemory, the memory in use, and the memory of an empty server. Managed services may not
-- report them, and then no limit is known.
local function memory_figures()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return 0 end
  local function field(name) return tonumber(info:match('\n' .. name .. ':(%d+)')) or 0 end
  -- Buffers keep their size after a large command, and would close the lane on an empty server.
  local buffers = field('mem_not_counted_for_evict') + field('mem_clients_normal')
  local empty = field('used_memory_startup')
  return field('maxmemory'), math.max(field('used_memory') - buffers, empty), empty
end

-- Why `jobs` more jobs, which need `bytes` at once, cannot join a pool's lane; nil if they can.
-- The two limits are the defaults, for a deployment that has not set its own.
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
  -- Stop well short of maxmemory, and count what accepted jobs have yet to write.
  local reserved = (redis.call('GET', base .. 'reserved') or 0) * shards
  if maxmemory > 0 and used + reserved + bytes > share then
    return { 'memory', max_memory_percent }
  end
end
