-- Returns nil if there is no such job, and otherwise {story, lost_at, how}. `lost_at` is nil unless
-- its generator has been lost, and no other has noticed yet.
local id = unpack(ARGV)

local job = job_of(id)
return job and { story_of(id), lease_ran_out_at(job) or false, SILENT }
