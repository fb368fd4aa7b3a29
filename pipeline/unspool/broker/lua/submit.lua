-- Store a job and queue it. Returns one of:
-- - {'accepted'}, also if the same job is already stored
-- - {'taken'}, if a job with this id has a different digest or choice
-- - {'unstaged'}, if the staged body is missing
-- - {cause, limit}, from `refusal` in room.lua
--
-- An empty `body` means that the body is in the hash that stage.lua created. The arguments from
-- `jobs` on are for `refusal`, which is skipped if `is_admitted` is 1.
local id, body, digest, choice, seed, model, pool, lane, timeout, reserve, is_admitted,
  jobs, bytes, shards, max_queued, max_memory_percent = unpack(ARGV)
local staged = base .. 'staged:' .. seed .. ':' .. id

local known_digest, known_choice = unpack(redis.call('HMGET', job_key(id), 'digest', 'choice'))
if known_digest then
  redis.call('DEL', staged)
  return { known_digest == digest and known_choice == choice and 'accepted' or 'taken' }
end
local refused = is_admitted == '0'
  and refusal(pool, lane, jobs, bytes, shards, max_queued, max_memory_percent)
if refused then return refused end

if body ~= '' then
  redis.call('HSET', job_key(id), 'body', body)
elseif redis.call('HEXISTS', staged, 'body') == 1 then
  redis.call('RENAME', staged, job_key(id))
  redis.call('PERSIST', job_key(id))
else
  return { 'unstaged' } -- Redis has lost the staged body
end

-- Remove whatever an earlier job with this id left behind, however that job ended.
redis.call('DEL', tokens_key(id), events_key(id))
redis.call('ZREM', base .. 'dead', id)
redis.call('ZREM', base .. 'expired', id)

redis.call('INCRBY', base .. 'reserved', reserve)
redis.call('HSET', job_key(id),
  'digest', digest, 'choice', choice, 'seed', seed, 'model', model, 'pool', pool,
  'lane', lane, 'order', clock[1] * 1000000 + clock[2], 'state', 'queued', 'attempts', 0,
  'submitted', now, 'reserve', reserve)
redis.call('ZADD', base .. 'timeouts', now + timeout, id)
enqueue('generator', id)
return { 'accepted' }
