-- Blobs: large parts of requests, which are stored once for all of a tenant's jobs on this shard.
--
-- A job's field `blobs` lists the digests of its own. Beside each blob is a sorted set of the jobs
-- that use it, by the times at which their hashes expire. Both keys expire at the latest of those
-- times, so a blob goes with its last job even if no script is there to see that.

local NEVER = 2 ^ 52 -- the expiry of a job that has no result yet

local function blob_key(tenant, digest) return base .. 'blob:' .. tenant .. ':' .. digest end

-- Record that the job in the hash `key` needs its blobs until `expires`, which may have passed.
local function keep_blobs_until(key, expires)
  local digests, tenant, order, seed = unpack(redis.call('HMGET', key, 'blobs', 'tenant', 'order', 'seed'))
  for digest in digests:gmatch('%S+') do
    local blob = blob_key(tenant, digest)
    local users = blob .. ':users'
    redis.call('ZADD', users, expires, order .. ':' .. seed)
    redis.call('ZREMRANGEBYSCORE', users, 0, now)
    local latest = string.format('%.0f', redis.call('ZRANGE', users, -1, -1, 'WITHSCORES')[2] or 0)
    redis.call('PEXPIREAT', blob, latest)
    redis.call('PEXPIREAT', users, latest)
  end
end
