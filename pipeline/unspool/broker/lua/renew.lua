-- Extend leases, even expired ones that nobody has taken. Returns {now, indexes of the lost}.
local role, leases, deadline = ARGV[1], base .. ARGV[2] .. ':leases', now + ARGV[3]

local lost = for_each_job(4, 3, function(id, fence, written)
  if may_write(role, id, fence, written + 1) == false then return false end
  redis.call('ZADD', leases, deadline, id)
end)
return { now, lost }
