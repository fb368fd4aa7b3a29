-- Check for room without sending the jobs. Returns the refusal that submit.lua would give, or nil.
local pool, lane, tenant, policy, jobs, bytes, shards, max_queued, max_memory_percent = unpack(ARGV)
return refusal(pool, lane, tenant, policy, jobs, bytes, shards, max_queued, max_memory_percent)
