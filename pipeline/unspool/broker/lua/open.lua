-- Start reading a job's events at entry `first`. Returns {seed, state, model, 1 if the job has
-- outlived its streams or else 0, entries}, or nil if there is no such job.
local id, first, count = unpack(ARGV)

local seed, state, model, has_result =
  unpack(redis.call('HMGET', job_key(id), 'seed', 'state', 'model', 'retained_until'))
if not seed then return nil end
local entries = redis.call('XRANGE', events_key(id), '0-' .. first, '+', 'COUNT', count)
local has_expired = has_result and redis.call('EXISTS', events_key(id)) == 0
return { seed, state, model, has_expired and 1 or 0, entries }
