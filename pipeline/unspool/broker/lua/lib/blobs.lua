-- Blobs: large parts of requests, which are stored once for all of a tenant's jobs on this shard.
--
-- A job's field `blobs` lists its blobs' digests. Beside each blob is a sorted set of the jobs
-- that use it, by the times at which their hashes expire. Both keys expire at the latest of those
-- times, so a blob expires with its last job even if no script runs.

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

-- A tenant is charged once for a blob, from its first job with that blob until the last is removed.
-- By then the blob and the job's hash may have expired, so the charges have a hash of their own.
local function charges_key(tenant) return tenant_key(tenant, 'blobs') end
local function charged_job(id, order) return 'job:' .. order .. ':' .. id end

local function charge_blobs(tenant, id, order, digests)
  if tenant == '' then return end
  local charges = charges_key(tenant)
  redis.call('HSET', charges, charged_job(id, order), digests)
  for digest in digests:gmatch('%S+') do
    if redis.call('HINCRBY', charges, 'jobs:' .. digest, 1) == 1 then
      local size = redis.call('STRLEN', blob_key(tenant, digest))
      redis.call('HSET', charges, 'bytes:' .. digest, size)
      add_tenant_bytes(tenant, size)
    end
  end
end

local function refund_blobs(tenant, id, order)
  local charges = charges_key(tenant)
  local digests = tenant ~= '' and redis.call('HGET', charges, charged_job(id, order))
  if not digests then return end
  redis.call('HDEL', charges, charged_job(id, order))
  for digest in digests:gmatch('%S+') do
    if redis.call('HINCRBY', charges, 'jobs:' .. digest, -1) == 0 then
      add_tenant_bytes(tenant, 0 - redis.call('HGET', charges, 'bytes:' .. digest))
      redis.call('HDEL', charges, 'jobs:' .. digest, 'bytes:' .. digest)
    end
  end
end
