-- Returns the secret that lets its holder read this job's events, or nil if there is no such job.
-- It is kept in the job's hash, so it dies with the job. `fresh` becomes it if there is none yet.
local id, fresh = unpack(ARGV)

if redis.call('EXISTS', job_key(id)) == 0 then return nil end
redis.call('HSETNX', job_key(id), 'watch_token', fresh)
return redis.call('HGET', job_key(id), 'watch_token')
