-- Extend a worker's leases, even expired ones if their jobs have not been queued again yet. Returns
-- {now, indexes of the rows whose claims are lost}.
local role, pool, lease = unpack(ARGV, 1, 3)
local leases, deadline = base .. pool .. ':leases', now + lease

local lost = for_each_job(4, 3, function(id, fence, written)
  if may_write(role, id, fence, written + 1) == false then return false end
  redis.call('ZADD', leases, deadline, id)
end)
return { now, lost }
