-- Ask for room without sending the jobs. Returns what `submit` would refuse them with, or nil.
local pool, lane, jobs, bytes, shards, max_queued, max_memory_percent = unpack(ARGV)
return refusal(pool, lane, jobs, bytes, shards, max_queued, max_memory_percent)
