-- Returns 1 if this request ended the job, 0 if something else did, and nil if there is none.
local id, request = unpack(ARGV)

if redis.call('EXISTS', job_key(id)) == 0 then return nil end
if close(id, 'cancelled', '', '') then redis.call('HSET', job_key(id), 'cancelled_by', request) end
return redis.call('HGET', job_key(id), 'cancelled_by') == request and 1 or 0
