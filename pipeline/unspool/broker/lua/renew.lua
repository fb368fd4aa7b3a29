-- Extend leases, even expired ones that nobody has taken. Returns {now, indexes of the lost}.
local role, pool, lease = unpack(ARGV, 1, 3)
local leases, deadline = base .. pool .. ':leases', now + lease

local lost = for_each_job(4, 3, function(id, fence, written)
  if may_write(role, id, fence, written + 1) == false then return false end
  redis.call('ZADD', leases, deadline, id)
end)
return { now, lost }
