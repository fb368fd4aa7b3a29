-- Stands before every script that moves a job. Generators and parsers hold jobs in the same way:
-- each role has a pool of queues and leases, a fence in the job's hash, and a stream it writes.

local MAX_STRIKES = 3

local function setting(name, default)
  return tonumber(redis.call('HGET', base .. 'settings', name) or default)
end

-- Totals for metrics. The model's name comes last, since it may hold any character. Callers can
-- send any name and totals last for ever, so names that no generator serves are counted together.
local function count(id, amount, name, label)
  local model, lane, attempts = unpack(redis.call('HMGET', job_key(id), 'model', 'lane', 'attempts'))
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

-- A stream's last entry is 1-n rather than 0-n, so that a reader can wait for the end alone.
local function append(stream, position, is_last, sum, data)
  redis.call('XADD', stream, (is_last and '1-' or '0-') .. position, 'sum', sum, 'data', data)
end

-- Queues are ordered by submission, so a job that comes back stands ahead of newer work.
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

-- What is common to every end, once the closing record is in the tokens stream.
local function after_closing(id)
  leave_pool('generator', id)
  redis.call('ZREM', base .. 'timeouts', id)
  local reserve = redis.call('HGET', job_key(id), 'reserve')
  if reserve then redis.call('DECRBY', base .. 'reserved', reserve) end
  if redis.call('EXISTS', base .. 'timeouts') == 0 then redis.call('DEL', base .. 'reserved') end
  redis.call('HDEL', job_key(id), 'plan', 'reserve')
  redis.call('HSET', job_key(id), 'ended', now)
  if redis.call('XLEN', tokens_key(id)) == 1 then enqueue('parser', id) end
end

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

-- End a job from outside its generator. Returns false if it has already ended.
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

-- Take a job from its holder, and queue it again. `crash_reason` says how the holder died, if it did.
--
-- A death without progress makes all the holder's jobs suspects. A worker runs one suspect at a
-- time, and only deaths as that suspect are strikes, so a job that merely shared a batch with a
-- killer is cleared by its next token.
local function give_up(role, id, crash_reason)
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

-- Whether the fence's holder may write `position` now; nil if it has already done so.
local function may_write(role, id, fence, position)
  if not holds(role, id, fence) then return false end
  local written = redis.call('XLEN', stream_of(role, id))
  if written >= position then return nil end
  if written == position - 1 then return true end
  give_up(role, id) -- Redis lost entries that the holder wrote: start again from what is left
  return false
end

-- Run `write` on each group of `width` arguments, the first a job's id. Returns the indexes,
-- from 0, of the refused groups. Ids would not do: a worker can hold a stale and a fresh claim.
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
