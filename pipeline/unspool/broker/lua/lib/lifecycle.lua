-- The steps that move a job between states. Prepended to every script that needs them.
--
-- A job is handled by a generator, which writes its tokens stream, and by a parser, which writes
-- its events stream. Both hold a job in the same way, so most functions here take a `role`. Each
-- role has a pool of queues and leases, and its own fields in the job's hash, such as
-- `generator_fence`. For each role:
--
-- 1. `enqueue` puts the job in a queue. It is queued for a generator when it is submitted, and for
--    a parser when its first token record is written.
-- 2. claim.lua moves it from the queue to the leases, and stores the worker's fence.
-- 3. `may_write` checks the fence and the position of each write.
-- 4. If the worker hands the job back or its lease expires, `requeue` returns it to step 1.
-- 5. The generator's part ends with the closing record, which the generator or `close` writes. The
--    parser's part ends when emit.lua stores the result.

local MAX_STRIKES = 3

local function setting(name, default)
  return tonumber(redis.call('HGET', base .. 'settings', name) or default)
end

-- Add to a counter for metrics. The model's name comes last in the field, because it may contain
-- any character. A job can name any model and counters never expire, so models that no generator
-- serves share one name. Otherwise the hash could grow without limit.
local function count(id, amount, name, label)
  local model, lane, attempts =
    unpack(redis.call('HMGET', job_key(id), 'model', 'lane', 'attempts'))
  local is_served = attempts ~= '0'
    or redis.call('SISMEMBER', base .. 'models', model) == 1
    or redis.call('HEXISTS', base .. 'counters', 'tokens|' .. lane .. '|' .. model) == 1
  if not is_served then model = '(unserved)' end
  redis.call('HINCRBY', base .. 'counters', name .. '|' .. label .. '|' .. model, amount)
end

local function pool_of(role, id)
  return base .. (role == 'parser' and 'parsers' or redis.call('HGET', job_key(id), 'pool'))
end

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

-- Put the job in `queue`, by default its lane's, and wake the pool's workers. Queues are ordered by
-- submission time, so a job that is queued again goes ahead of newer jobs.
local function enqueue(role, id, queue)
  local pool = pool_of(role, id)
  local lane, order = unpack(redis.call('HMGET', job_key(id), 'lane', 'order'))
  redis.call('ZADD', pool .. ':' .. (queue or lane), order, id)
  wake(pool .. ':bell')
end

local function leave_pool(role, id)
  local pool = pool_of(role, id)
  for _, set in ipairs({ 'leases', 'suspects', 'interactive', 'batch' }) do
    redis.call('ZREM', pool .. ':' .. set, id)
  end
  redis.call('HDEL', job_key(id), role .. '_fence')
end

-- Clean up after a job's closing record has been appended, whoever wrote it.
local function after_closing(id)
  leave_pool('generator', id)
  redis.call('ZREM', base .. 'timeouts', id)
  local reserve = redis.call('HGET', job_key(id), 'reserve')
  if reserve then redis.call('DECRBY', base .. 'reserved', reserve) end
  if redis.call('EXISTS', base .. 'timeouts') == 0 then redis.call('DEL', base .. 'reserved') end
  redis.call('HDEL', job_key(id), 'plan', 'reserve')
  redis.call('HSET', job_key(id), 'ended', now)
  -- A job is normally queued for a parser with its opening record, but this one never had one.
  if redis.call('XLEN', tokens_key(id)) == 1 then enqueue('parser', id) end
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

-- End a job from outside its generator, by appending a closing record. Returns false if the job has
-- already ended or does not exist.
local function close(id, status, code, message)
  local seed, ended = unpack(redis.call('HMGET', job_key(id), 'seed', 'ended'))
  if not seed or ended then return false end
  local last = redis.call('XREVRANGE', tokens_key(id), '+', '-', 'COUNT', 1)[1]
  local record = cmsgpack.pack({ 'close', status, code, message })
  local sum = crc32(record, bit.tobit(tonumber(last and last[2][2] or seed)))
  append(tokens_key(id), redis.call('XLEN', tokens_key(id)) + 1, true, sum, record)
  redis.call('HSET', job_key(id), 'state', status)
  after_closing(id)
  return true
end

-- Take a job from its worker, and queue it again. `crash_reason` says how the worker died, if it
-- did. The job has made progress if its stream is longer than `mark`, which claim.lua stored.
--
-- When a worker dies, each of its jobs that made no progress becomes a suspect, since any of them
-- may be the cause. A worker runs one suspect at a time, and only a death while the job is already
-- a suspect counts as a strike. So a job that merely ran beside the one that caused the crash is
-- cleared by its next token. At MAX_STRIKES, the job fails and becomes a dead letter.
local function requeue(role, id, crash_reason)
  local job = job_key(id)
  local mark, suspect, strikes, owner = unpack(redis.call(
    'HMGET', job, role .. '_mark', role .. '_suspect', role .. '_strikes', role .. '_owner'))
  local written = redis.call('XLEN', stream_of(role, id))
  local had_nothing_to_do = role == 'parser' and written == redis.call('XLEN', tokens_key(id))
  leave_pool(role, id)
  if crash_reason then count(id, 1, 'takeovers', role) end
  if written > tonumber(mark) or had_nothing_to_do then
    redis.call('HDEL', job, role .. '_suspect', role .. '_strikes')
    suspect = false
  elseif crash_reason then
    strikes = (strikes or 0) + (suspect and 1 or 0)
    suspect = true
    redis.call('HSET', job, role .. '_suspect', 1, role .. '_strikes', strikes)
    if strikes >= MAX_STRIKES then
      local cause = string.format(
        '%d %ss in a row died or stalled on this job without progress. The last, %s, %s.',
        strikes + 1, role, owner, crash_reason)
      redis.call('HSET', job, 'dead_cause', cause)
      if role == 'generator' then return close(id, 'failed', 'too_many_attempts', cause) end
      -- The next parser must fail the job without parsing it.
      redis.call('HSET', job, 'parser_verdict', cause)
      redis.call('HDEL', job, 'parser_suspect', 'parser_strikes')
      suspect = false
    end
  end
  if role == 'generator' then redis.call('HSET', job, 'state', 'queued') end
  enqueue(role, id, suspect and 'suspects')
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
