-- The steps that move a job between states. Prepended to every script that needs them.
--
-- A job is handled by a generator, which writes its tokens stream, and by a parser, which writes
-- its events stream. Both hold a job in the same way, so most functions here take a `role`. Each
-- role has a pool of queues and leases, and its own fields in the job's hash, such as
-- `generator_fence`. For each role:
--
-- 1. `enqueue` puts the job in a queue. It is queued for a generator when it is submitted, and for
--    a parser when its first token record is written.
-- 2. `give_to_worker` moves it from the queue to the leases, and stores the worker's fence.
-- 3. `may_write` checks the fence and the position of each write.
-- 4. If the worker hands the job back or its lease expires, `requeue` returns it to step 1.
-- 5. The generator's part ends with the closing record, which the generator or `close` writes. The
--    parser's part ends when emit.lua stores the result.

-- After this many deaths of its workers in a row, without progress, a job is a suspect or a dead
-- letter. See `requeue`.
local SUSPECT_DEATHS, MAX_DEATHS = 2, 5

-- Add to a counter for metrics. The model's name comes last in the field, because it may contain
-- any character. A job can name any model and counters never expire, so models that no generator
-- serves share one name. Otherwise the hash could grow without limit.
local counted_as = {} -- by job id
local function count(id, amount, name, label)
  if not counted_as[id] then
    local model, lane, attempts =
      unpack(redis.call('HMGET', job_key(id), 'model', 'lane', 'attempts'))
    local is_served = attempts ~= '0'
      or redis.call('SISMEMBER', base .. 'models', model) == 1
      or redis.call('HEXISTS', base .. 'counters', 'tokens|' .. lane .. '|' .. model) == 1
    counted_as[id] = is_served and model or '(unserved)'
  end
  redis.call('HINCRBY', base .. 'counters', name .. '|' .. label .. '|' .. counted_as[id], amount)
end

local function pool_of(role, job) return role == 'parser' and base .. 'parsers' or job.pool end

local function stream_of(role, id)
  return role == 'parser' and events_key(id) or tokens_key(id)
end

local function holds(role, id, fence)
  return redis.call('HGET', job_key(id), role .. '_fence') == fence
end

-- Entry n has the id 0-n, but a stream's last entry has 1-n. So a reader that only wants the end
-- can block on an id between the two ranges.
local function append(stream, position, is_last, sum, data)
  redis.call('XADD', stream, (is_last and '1-' or '0-') .. position, 'sum', sum, 'data', data)
end

-- The model versions that have written to the job, in order.
local function versions_of(id)
  local stored = redis.call('HGET', job_key(id), 'versions')
  return stored and cjson.decode(stored) or {}
end

-- Queue the job, and wake the pool's workers. `kind` is 'new', 'interrupted' or 'suspect'.
local function enqueue(role, job, kind)
  local pool = pool_of(role, job)
  if role == 'parser' then
    redis.call('HDEL', job_key(job.id), 'parser_idle')
    redis.call('ZADD', pool .. ':' .. (kind == 'suspect' and 'suspects' or job.lane), job.order, job.id)
  else
    local is_pinned = kind ~= 'new' and not redis.call('HGET', job_key(job.id), 'allow_model_change')
    local versions = is_pinned and versions_of(job.id) or {}
    set_state(job, 'queued')
    add_to_queue(job, kind, versions[#versions])
  end
  wake(pool .. ':bell')
end

-- Record the version of the generator that holds the job, if it has written anything.
local function note_version(id)
  local version, written_before =
    unpack(redis.call('HMGET', job_key(id), 'generator_version', 'generator_from'))
  if not version then return end
  redis.call('HDEL', job_key(id), 'generator_version')
  local versions = versions_of(id)
  if redis.call('XLEN', tokens_key(id)) > written_before + 0 and versions[#versions] ~= version then
    versions[#versions + 1] = version
    redis.call('HSET', job_key(id), 'versions', cjson.encode(versions))
  end
end

-- Take the job out of its queue, or away from the worker that holds it.
local function leave_pool(role, job)
  local pool, id = pool_of(role, job), job.id
  redis.call('ZREM', pool .. ':leases', id)
  redis.call('HDEL', job_key(id), role .. '_fence')
  if role == 'parser' then
    redis.call('ZREM', pool .. ':suspects', id)
    redis.call('ZREM', pool .. ':' .. job.lane, id)
    return
  end
  remove_from_queue(job)
  note_version(id)
  if job.tenant ~= '' and redis.call('SREM', tenant_key(job.tenant, 'running'), id) == 1 then
    unblock_tenant(job.tenant)
  end
end

-- A parser lets go of a job that has no generator (see renew.lua). Call this when there may be new
-- records to parse.
local function resume_parsing(id)
  if redis.call('HEXISTS', job_key(id), 'parser_idle') == 1 then
    local job = job_of(id)
    leave_pool('parser', job)
    enqueue('parser', job)
  end
end

local function give_to_worker(role, job, worker, version, fence)
  local id, key = job.id, job_key(job.id)
  local written = redis.call('XLEN', stream_of(role, id))
  -- `requeue` sees progress if the stream grows beyond `mark`. A generator's opening record does
  -- not count, because even a job that crashes its engine gets that far.
  local mark = math.max(written, role == 'parser' and 0 or 1)
  if role == 'parser' then
    redis.call('ZREM', base .. 'parsers:' .. (job.is_suspect and 'suspects' or job.lane), id)
  else
    local preferred, is_new = job.preferred, job.queue:match(':new$')
    remove_from_queue(job)
    set_state(job, 'running')
    redis.call('HINCRBY', key, 'attempts', 1)
    redis.call('HSET', key, 'generator_version', version, 'generator_from', written, 'taken', now)
    if job.tenant ~= '' then redis.call('SADD', tenant_key(job.tenant, 'running'), id) end
    if is_new then
      charge_estimate(job)
      redis.call('ZREM', base .. 'queue_timeouts', id)
    else
      resume_parsing(id)
    end
    if preferred then count(id, 1, 'turns', preferred == worker and 'kept' or 'moved') end
  end
  redis.call('HSET', key, role .. '_fence', fence, role .. '_mark', mark, role .. '_owner', worker)
end

-- Append a job's closing record, whoever wrote it, and end the generator's part.
local function append_closing(job, position, sum, record)
  local id = job.id
  leave_pool('generator', job)
  append(tokens_key(id), position, true, sum, record)
  redis.call('ZREM', base .. 'timeouts', id)
  redis.call('ZREM', base .. 'queue_timeouts', id)
  local reserve = redis.call('HGET', job_key(id), 'reserve')
  if reserve then redis.call('DECRBY', base .. 'reserved', reserve) end
  if redis.call('EXISTS', base .. 'timeouts') == 0 then redis.call('DEL', base .. 'reserved') end
  redis.call('HDEL', job_key(id), 'plan', 'reserve', 'turn')
  redis.call('HSET', job_key(id), 'ended', now)
  -- A job is normally queued for a parser with its opening record, but this one may have had none.
  if position == 1 then enqueue('parser', job) else resume_parsing(id) end
end

-- Continue the checksum `sum` over `data`, with the same result as zlib's crc32.
local function crc32(data, sum)
  sum = bit.bnot(sum)
  for i = 1, #data do
    sum = bit.bxor(sum, data:byte(i))
    for _ = 1, 8 do
      sum = bit.bxor(bit.rshift(sum, 1), bit.band(0xEDB88320, -bit.band(sum, 1)))
    end
  end
  return bit.bnot(sum) % 2 ^ 32
end

local SILENT = 'let its lease run out' -- what is known of a worker that was killed or has stalled

-- When the lease of the job's generator ran out, or nil if it has not. Until another generator
-- looks for work, such a job is still `running`.
local function lease_ran_out_at(job)
  local ends_at = tonumber(redis.call('ZSCORE', job.pool .. ':leases', job.id))
  return ends_at and ends_at < now and ends_at or nil
end

-- Record a generator's attempt that is over although its job is not. See store/stories.py. The job
-- must still be in its pool's leases.
local function note_attempt(job, cause, detail)
  local MAX_KEPT = 100
  local id, key = job.id, job_key(job.id)
  local stored, owner, taken, from =
    unpack(redis.call('HMGET', key, 'earlier_attempts', 'generator_owner', 'taken', 'generator_from'))
  if not taken then return end
  local attempts = stored and cjson.decode(stored) or {}
  local left, written = lease_ran_out_at(job) or now, redis.call('XLEN', tokens_key(id))
  attempts[#attempts + 1] = { owner, taken + 0, left, from + 0, written, cause, detail or '' }
  if #attempts > MAX_KEPT then table.remove(attempts, 2) end -- the first shows the wait
  redis.call('HSET', key, 'earlier_attempts', cjson.encode(attempts))
  redis.call('HDEL', key, 'taken')
  if cause == 'preempted' then count(id, 1, 'num_preemptions', job.lane) end
end

-- End a job from outside its generator, by appending a closing record. Returns false if the job has
-- already ended or does not exist.
local function close(id, status, code, message)
  local job = job_of(id)
  if not job or job.ended then return false end
  if lease_ran_out_at(job) then note_attempt(job, 'lost', SILENT) end
  local last = redis.call('XREVRANGE', tokens_key(id), '+', '-', 'COUNT', 1)[1]
  local sum_so_far = last and last[2][2] or redis.call('HGET', job_key(id), 'seed')
  local record = cmsgpack.pack({ 'close', status, code, message })
  local sum = crc32(record, bit.tobit(tonumber(sum_so_far)))
  append_closing(job, redis.call('XLEN', tokens_key(id)) + 1, sum, record)
  set_state(job, status)
  return true
end

-- Take a job from its worker, and queue it again. `crash_reason` says how the worker died, if it
-- did, and otherwise `cause` says why it gave the job up. The job has made progress if its stream
-- is longer than the `mark` of its claim.
--
-- One death says little about a job, since all of the worker's jobs share it. After a second death
-- without progress, the job is a suspect. A worker runs one suspect at a time, so a job that merely
-- ran beside the real cause is cleared by its next token. At MAX_DEATHS, the job fails and becomes
-- a dead letter.
local function requeue(role, id, crash_reason, cause)
  local job, key = job_of(id), job_key(id)
  local mark, deaths, owner =
    unpack(redis.call('HMGET', key, role .. '_mark', role .. '_deaths', role .. '_owner'))
  deaths = tonumber(deaths) or 0
  local written = redis.call('XLEN', stream_of(role, id))
  local had_nothing_to_do = role == 'parser' and written == redis.call('XLEN', tokens_key(id))
  -- An error's arguments may quote any job of the worker, whoever's it is. Only its type is told.
  local how_lost = crash_reason and crash_reason:match('^[^(]*')
  if role == 'generator' then
    note_attempt(job, crash_reason and 'lost' or cause or 'handed_back', how_lost)
  end
  leave_pool(role, job)
  if crash_reason then count(id, 1, 'takeovers', role) end
  if written > tonumber(mark) or had_nothing_to_do then
    deaths = 0
  elseif crash_reason then
    deaths = deaths + 1
  end
  if deaths >= MAX_DEATHS then
    local verdict = string.format(
      '%d %ss in a row died or stalled on this job without progress. The last, %s, %s.',
      deaths, role, owner, how_lost)
    redis.call('HSET', key, 'dead_cause', verdict)
    if role == 'generator' then return close(id, 'failed', 'too_many_attempts', verdict) end
    redis.call('HSET', key, 'parser_verdict', verdict) -- the next parser fails it without parsing it
    deaths = 0
  end
  redis.call('HSET', key, role .. '_deaths', deaths, role .. '_left_at', now,
    role .. '_lost', crash_reason and owner .. ', which ' .. how_lost or '')
  enqueue(role, job, deaths >= SUSPECT_DEATHS and 'suspect' or 'interrupted')
end

-- Returns true if the worker with this fence may write the entry at `position` now, nil if that
-- entry is already written, and false if the worker has lost its claim.
local function may_write(role, id, fence, position)
  if not holds(role, id, fence) then return false end
  local written = redis.call('XLEN', stream_of(role, id))
  if written >= position then return nil end
  if written == position - 1 then return true end
  -- Redis has lost entries that this worker wrote. The next claim continues from those that remain.
  requeue(role, id)
  return false
end

-- Call `write` on each row of `width` arguments, from ARGV[first] on. A row starts with a job's id.
-- It is refused if `write` returns false or raises an error, and the other rows still run.
--
-- Returns the indexes, from 0, of the refused rows. Job ids would be ambiguous, because a worker
-- can hold both a stale and a fresh claim on the same job.
local function for_each_job(first, width, write)
  local refused = {}
  for i = first, #ARGV, width do
    local ran, accepted = pcall(write, unpack(ARGV, i, i + width - 1))
    if not ran then
      local why = type(accepted) == 'table' and accepted.err or tostring(accepted)
      redis.log(redis.LOG_WARNING, 'unspool job ' .. ARGV[i] .. ': ' .. why)
    end
    if not ran or accepted == false then refused[#refused + 1] = (i - first) / width end
  end
  return refused
end
