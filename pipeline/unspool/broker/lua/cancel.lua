-- Returns {1 if this request ended the job or else 0, which choice it is}, or nil if there is none.
-- With `only_choice`, any other job of this id counts as none.
local id, request, only_choice = unpack(ARGV)

local seed, choice = unpack(redis.call('HMGET', job_key(id), 'seed', 'choice'))
if not seed or (only_choice ~= '' and choice ~= only_choice) then return nil end
if close(id, 'cancelled', '', '') then redis.call('HSET', job_key(id), 'cancelled_by', request) end
return { redis.call('HGET', job_key(id), 'cancelled_by') == request and 1 or 0, choice or '' }
