-- Returns the secret that lets its holder read this job's events, or nil if there is no such job.
-- If the job has no secret yet, `fresh` is stored as its secret. It is kept in the job's hash, so
-- it is deleted with the job.
local id, fresh = unpack(ARGV)

if redis.call('EXISTS', job_key(id)) == 0 then return nil end
redis.call('HSETNX', job_key(id), 'watch_token', fresh)
return redis.call('HGET', job_key(id), 'watch_token')
