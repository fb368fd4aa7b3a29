-- Prepended to every script. KEYS[1] is the shard's key prefix. All other keys are built from it,
-- so they share its cluster slot. Every script must be safe to send twice, because a client sends
-- it again if the reply is lost.

local base = KEYS[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000) -- Unix time in ms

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
