-- Record that an ended job has been submitted again as `new_id`. It stops being a dead letter.
local id, seed, new_id = unpack(ARGV)
if redis.call('HGET', job_key(id), 'seed') ~= seed then return end
redis.call('HSET', job_key(id), 'retried_as', new_id)
redis.call('ZREM', base .. 'dead', id)
mark_read(job_of(id), true)
