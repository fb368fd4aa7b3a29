-- Returns a job's story, whose fields are all nil if there is no such job.
local id = unpack(ARGV)
return story_of(id)
