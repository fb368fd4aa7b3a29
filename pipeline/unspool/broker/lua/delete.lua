-- Remove an ended job. Returns 0 if it has no result yet, and otherwise 1.
local id = unpack(ARGV)

local job = job_of(id)
if not job then return 1 end
if redis.call('HEXISTS', job_key(id), 'result') == 0 then return 0 end
remove_job(member_of(job))
return 1
