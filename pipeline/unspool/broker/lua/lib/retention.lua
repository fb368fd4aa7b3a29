-- How long an ended job is kept.
--
-- Its streams expire when its lane's retention is over, at the time in `retained_until`. So does its
-- hash, if someone has read the result. If not, the hash stays for up to `retention_unread`. The
-- field `expires` says when the job goes.
--
-- A subscriber group may still need the hash after that, or after a `delete`. The field `holds`
-- counts such deliveries. A hash that has any is renamed and not deleted, so that the job is gone
-- for everyone else and its id is free.

local DEFAULT_RETENTION_UNREAD = 604800 -- seconds, as in store/settings.py
local MAX_EXPIRED_IDS, EXPIRED_IDS_TTL = 10000, 30 * 24 * 3600 * 1000
local REMOVED_AT_ONCE = 500

-- These sorted sets have the same members: see `member_of`.
local ENDED = base .. 'ended' -- every job with a result, by the time of that in microseconds
local UNREAD = base .. 'unread' -- those that nobody has read, by the same time in ms
local EXPIRY = base .. 'expiry' -- all of them again, by `expires`

local function kept_key(id, order) return base .. 'kept:' .. order .. ':' .. id end

local function retention_unread() return setting('retention_unread', DEFAULT_RETENTION_UNREAD) * 1000 end

-- An ended job's member in those sets. It holds all that `remove_job` needs, because the job's hash
-- may have expired by then.
local function member_of(job)
  local size = redis.call('HGET', job_key(job.id), 'size')
  return table.concat({ job.id, job.order, job.tenant, size, job.listed_as }, ' ')
end

-- The job that `member` describes, or nil if it is gone. A later job may have its id.
local function job_from(member)
  local id, order = member:match('^(%S+) (%S+)')
  local job = job_of(id)
  return job and job.order == order and job or nil
end

-- Call this whenever a hash's `expires` or `holds` has changed. A live job's hash never expires.
local function update_ttl(key)
  local expires, holds, has_blobs = unpack(redis.call('HMGET', key, 'expires', 'holds', 'blobs'))
  if not expires then return end
  if holds then expires = math.max(expires, now + retention_unread()) end
  if has_blobs then keep_blobs_until(key, expires) end
  redis.call('PEXPIREAT', key, expires)
end

local function set_expiry(id, member, expires)
  redis.call('ZADD', EXPIRY, expires, member)
  redis.call('ZADD', base .. 'dead', 'XX', expires, id)
  redis.call('HSET', job_key(id), 'expires', expires)
  update_ttl(job_key(id))
end

-- Start the retention of a job that has just got its result, at the time `stamp` in microseconds.
local function retain(job, stamp, retained_until, is_read)
  local id, member = job.id, member_of(job)
  redis.call('HSET', job_key(id), 'retained_until', retained_until)
  redis.call('PEXPIREAT', tokens_key(id), retained_until)
  redis.call('PEXPIREAT', events_key(id), retained_until)
  redis.call('ZADD', ENDED, stamp, member)
  if not is_read then redis.call('ZADD', UNREAD, now, member) end
  set_expiry(id, member, is_read and retained_until or math.max(retained_until, now + retention_unread()))
end

-- A dead letter counts as unread until it is retried, so that an operator can still find it.
local function mark_read(job, is_retried)
  local retained_until, dead_cause =
    unpack(redis.call('HMGET', job_key(job.id), 'retained_until', 'dead_cause'))
  if not retained_until or (dead_cause and not is_retried) then return end
  local member = member_of(job)
  if redis.call('ZREM', UNREAD, member) == 0 then return end
  -- A result that is first read late gets a whole retention from now, as its reader may ask again.
  local is_late = retained_until + 0 <= now
  set_expiry(job.id, member, is_late and now + retained_until - job.ended or retained_until)
end

local function remove_job(member)
  if redis.call('ZREM', EXPIRY, member) == 0 then return end
  redis.call('ZREM', ENDED, member)
  redis.call('ZREM', UNREAD, member)
  local id, order, tenant, size, part = member:match('^(%S+) (%S+) (%S*) (%S+) (.*)$')
  for _, scope in ipairs(scopes_of(tenant)) do remove_from_index(scope, part, id, order) end
  add_tenant_bytes(tenant, 0 - size)
  refund_blobs(tenant, id, order)

  local key = job_key(id)
  local its_order, holds, is_result_held, has_blobs =
    unpack(redis.call('HMGET', key, 'order', 'holds', 'is_result_held', 'blobs'))
  if its_order ~= order then return end
  if holds then
    redis.call('HSET', key, 'expires', 0) -- so that the last delivery to go deletes it
    if not is_result_held then redis.call('HDEL', key, 'result') end
    redis.call('RENAME', key, kept_key(id, order))
  elseif has_blobs then
    keep_blobs_until(key, 0)
  end
  redis.call('DEL', key, tokens_key(id), events_key(id))
  redis.call('ZREM', base .. 'dead', id)
end

-- Returns whether more are left. The latest ids are kept, so that a client can tell an expired job
-- from one that never existed.
local function remove_expired_jobs()
  local expired = redis.call('ZRANGEBYSCORE', EXPIRY, 0, now, 'LIMIT', 0, REMOVED_AT_ONCE)
  for _, member in ipairs(expired) do
    remove_job(member)
    redis.call('ZADD', base .. 'expired', now, member:match('^%S+'))
  end
  if #expired > 0 then
    redis.call('ZREMRANGEBYRANK', base .. 'expired', 0, -MAX_EXPIRED_IDS - 1)
    redis.call('PEXPIRE', base .. 'expired', EXPIRED_IDS_TTL)
  end
  return #expired == REMOVED_AT_ONCE
end
