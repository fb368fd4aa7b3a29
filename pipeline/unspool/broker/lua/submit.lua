-- Accept a job. Returns {outcome, detail...}.
local id, body, digest, seed, model, pool, lane, timeout = unpack(ARGV, 1, 8)
local reserve, shards, max_queued, max_memory_percent = unpack(ARGV, 9)

local known = redis.call('HGET', job_key(id), 'digest')
if known then return { known == digest and 'accepted' or 'conflict' } end

max_queued = setting('max_queued_' .. lane, max_queued)
if redis.call('ZCARD', base .. pool .. ':' .. lane) >= math.ceil(max_queued / shards) then
  return { 'queue', max_queued }
end

-- Stop well short of maxmemory, so that accepted jobs have room to finish. A batch is queued long
-- before it is written, so its lane also counts what its jobs will come to hold.
max_memory_percent = setting('max_memory_percent_' .. lane, max_memory_percent)
local memory = redis.call('INFO', 'memory')
local limit = tonumber(memory:match('\nmaxmemory:(%d+)'))
local needed = memory:match('used_memory:(%d+)') + #body
if lane == 'batch' then needed = needed + (redis.call('GET', base .. 'reserved') or 0) * shards end
if limit > 0 and needed > limit * max_memory_percent / 100 then
  return { 'memory', max_memory_percent }
end

-- Nothing of an earlier job with this id may show through, however that job went.
redis.call('DEL', tokens_key(id), events_key(id))
redis.call('ZREM', base .. 'dead', id)

if lane == 'batch' then
  redis.call('INCRBY', base .. 'reserved', reserve)
  redis.call('HSET', job_key(id), 'reserve', reserve)
end
redis.call('HSET', job_key(id),
  'body', body, 'digest', digest, 'seed', seed, 'model', model, 'pool', pool, 'lane', lane,
  'order', clock[1] * 1000000 + clock[2], 'state', 'queued', 'attempts', 0, 'submitted', now)
redis.call('ZADD', base .. 'timeouts', now + timeout, id)
enqueue('generator', id)
return { 'accepted' }
