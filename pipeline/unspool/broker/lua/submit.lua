-- Store a job and queue it. Returns one of:
-- - {'accepted'}, also if the same job is already stored
-- - {'taken'}, if a job with this id has a different digest or choice
-- - {'unstaged'}, if one of the `blobs` is missing
-- - {cause, limit}, from `refusal` in room.lua
--
-- `length` is that of the job's JSON, if `body` is only a list of its pieces. The arguments from
-- `pool` on are for `refusal`, which is skipped if `is_admitted` is 1. `preferred` is the generator
-- that had the conversation's previous turn, and `turn` names this turn for the next one.
local id, body, length, note, trace, digest, choice, seed, model, timeout, queue_timeout, reserve, priority,
  allow_model_change, turn, preferred, blobs, is_admitted,
  pool, lane, tenant, policy, jobs, bytes, shards, max_queued, max_memory_percent = unpack(ARGV)

local known_digest, known_choice = unpack(redis.call('HMGET', job_key(id), 'digest', 'choice'))
if known_digest then
  return { known_digest == digest and known_choice == choice and 'accepted' or 'taken' }
end
local refused = is_admitted == '0'
  and refusal(pool, lane, tenant, policy, jobs, bytes, shards, max_queued, max_memory_percent)
if refused then return refused end

for digest in blobs:gmatch('%S+') do
  if redis.call('EXISTS', blob_key(tenant, digest)) == 0 then return { 'unstaged' } end
end

-- Remove whatever an earlier job with this id left behind, however that job ended.
redis.call('DEL', tokens_key(id), events_key(id))
redis.call('ZREM', base .. 'dead', id)
redis.call('ZREM', base .. 'expired', id)

local key = job_key(id)
local size = #body + #note + reserve
redis.call('INCRBY', base .. 'reserved', reserve)
add_tenant_bytes(tenant, size)
redis.call('HSET', key,
  'body', body, 'digest', digest, 'choice', choice, 'seed', seed, 'model', model, 'pool', pool, 'lane', lane,
  'tenant', tenant, 'priority', priority, 'turn', turn, 'size', size, 'reserve', reserve,
  'order', now_us, 'submitted', now, 'attempts', 0)
if length ~= '' then redis.call('HSET', key, 'length', length) end
if note ~= '' then redis.call('HSET', key, 'note', note) end
if trace ~= '' then redis.call('HSET', key, 'trace', trace) end
if blobs ~= '' then
  redis.call('HSET', key, 'blobs', blobs)
  keep_blobs_until(key, NEVER)
  charge_blobs(tenant, id, redis.call('HGET', key, 'order'), blobs)
end
if preferred ~= '' then
  redis.call('HSET', key, 'preferred', preferred)
  -- Affinity can hold a job back for half a minute, and must not be the reason that it times out.
  local URGENT_WITHIN = 60000 -- ms
  if math.min(timeout, tonumber(queue_timeout) or timeout) < URGENT_WITHIN then
    redis.call('HSET', key, 'is_urgent', 1)
  end
end
if allow_model_change == '1' then redis.call('HSET', key, 'allow_model_change', 1) end
redis.call('ZADD', base .. 'timeouts', now + timeout, id)
if queue_timeout ~= '' then redis.call('ZADD', base .. 'queue_timeouts', now + queue_timeout, id) end
enqueue('generator', job_of(id), 'new')
return { 'accepted' }
