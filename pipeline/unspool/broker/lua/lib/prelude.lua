-- Prepended to every shard's script. KEYS[1] is its key prefix. All other keys are built from it,
-- so they share its cluster slot. Every script must be safe to send twice, because a client sends
-- it again if the reply is lost.

local base = KEYS[1]

-- A later release sets this key before it migrates the shard, so that no script of this release can
-- touch data that it does not understand.
local FORMAT_VERSION = '2'
local stored_format = redis.call('GET', base .. 'format')
if stored_format and stored_format ~= FORMAT_VERSION then
  return redis.error_reply('The data now has format ' .. stored_format .. '. Upgrade unspool.')
end

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000) -- Unix time in ms
local now_us = clock[1] * 1000000 + clock[2]

local function job_key(id) return base .. 'job:' .. id end
local function tokens_key(id) return base .. 'tokens:' .. id end
local function events_key(id) return base .. 'events:' .. id end

-- End any XREAD that is blocked on this wake-up stream. Unlike a pub/sub message, the entry is
-- still there for a reader that starts its read a moment later.
local function wake(wakeup_key)
  redis.call('XADD', wakeup_key, 'MAXLEN', 1, '*', 'ring', '')
  redis.call('PEXPIRE', wakeup_key, 5000)
end

-- Turn a reply of the form {name, value, name, value...} into a table by name.
local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local settings
local function setting(name, default)
  settings = settings or as_table(redis.call('HGETALL', base .. 'config'))
  return tonumber(settings[name] or default)
end

-- The fields of a job that decide where it is queued and listed, or nil if there is no such job.
local function job_of(id)
  local f = redis.call('HMGET', job_key(id), 'order', 'pool', 'lane', 'model', 'tenant', 'priority',
    'preferred', 'queue', 'listed_as', 'submitted', 'ended', 'is_urgent', 'length')
  return f[1] and {
    id = id, order = f[1], pool = base .. f[2], lane = f[3], model = f[4], tenant = f[5],
    priority = tonumber(f[6]), preferred = f[7], queue = f[8], listed_as = f[9],
    submitted = tonumber(f[10]), ended = f[11], is_urgent = f[12], length = f[13],
  } or nil
end

-- The bytes of the job's JSON, also if its body is stored in pieces.
local function length_of(job) return job.length or redis.call('HSTRLEN', job_key(job.id), 'body') end
