-- Remove an ended job. Returns 0 if it has no result yet, and otherwise 1.
local id = unpack(ARGV)

local seed, reference = unpack(redis.call('HMGET', job_key(id), 'seed', 'reference'))
if not seed then return 1 end
if not reference then return 0 end
forget_job(remains_of(job_of(id)))
redis.call('DEL', job_key(id), tokens_key(id), events_key(id))
redis.call('ZREM', base .. 'dead', id)
drop_reference(reference)
return 1
