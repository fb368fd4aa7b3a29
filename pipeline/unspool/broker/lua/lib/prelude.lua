-- Stands before every script. KEYS[1] is the shard's key prefix: all other keys are made from it,
-- and so share its cluster slot. Every script is safe to send twice.

local base = KEYS[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function job_key(id) return base .. 'job:' .. id end
local function tokens_key(id) return base .. 'tokens:' .. id end
local function events_key(id) return base .. 'events:' .. id end

-- Wake whoever blocks on this stream. Unlike a pub/sub message, a ring waits for a late reader.
local function wake(wakeup_key)
  redis.call('XADD', wakeup_key, 'MAXLEN', 1, '*', 'ring', '')
  redis.call('PEXPIRE', wakeup_key, 5000)
end

local function as_table(pairs_in_a_row)
  local fields = {}
  for i = 1, #pairs_in_a_row, 2 do fields[pairs_in_a_row[i]] = pairs_in_a_row[i + 1] end
  return fields
end
