-- Cancel a job. Returns {1 if this request ended the job or else 0, the job's `choice`}, or nil if
-- there is no such job. With `only_choice`, a job with a different `choice` is treated as missing.
-- `request` is stored so that a retry of this call gets the same answer. `is_unwanted` is 1 if
-- nobody will read the result.
local id, request, only_choice, reason, is_unwanted = unpack(ARGV)

local seed, choice = unpack(redis.call('HMGET', job_key(id), 'seed', 'choice'))
if not seed or (only_choice ~= '' and choice ~= only_choice) then return nil end
if close(id, 'cancelled', '', reason) then redis.call('HSET', job_key(id), 'cancelled_by', request) end
if is_unwanted == '1' then
  redis.call('HSET', job_key(id), 'is_unwanted', 1)
  mark_read(job_of(id))
end
return { redis.call('HGET', job_key(id), 'cancelled_by') == request and 1 or 0, choice or '' }
