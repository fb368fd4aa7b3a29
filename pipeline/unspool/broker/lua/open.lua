-- Start reading a job's events at entry `first`. Returns {seed, state, model, entries}, or nil.
local id, first, count = unpack(ARGV)

local seed, state, model = unpack(redis.call('HMGET', job_key(id), 'seed', 'state', 'model'))
if not seed then return nil end
local entries = redis.call('XRANGE', events_key(id), '0-' .. first, '+', 'COUNT', count)
return { seed, state, model, entries }
