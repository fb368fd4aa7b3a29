-- Lease waiting jobs to a worker. Returns {streak, {job...}}.
local role, pool, worker, fence = ARGV[1], base .. ARGV[2], ARGV[3], ARGV[4]
local lease, free, preemptible, streak = ARGV[5] + 0, ARGV[6] + 0, ARGV[7] + 0, ARGV[8] + 0
local may_reap, takes_suspect = ARGV[9] == '1', ARGV[10] == '1'

local BATCH_TURN = 10 -- while both lanes wait, every tenth start is a batch job's
local PREEMPT_AFTER = 100 -- ms that a job waits for a free slot elsewhere, before it pushes in
local MAX_BYTES = 16 * 2 ^ 20

local function describe(taken)
  local jobs = {}
  for _, item in ipairs(taken) do
    local id, has_turn = item[1], item[2]
    if holds(role, id, fence) then
      local fields = redis.call('HMGET', job_key(id), 'body', 'seed', 'lane', role .. '_suspect',
        role == 'parser' and 'parser_verdict' or 'plan')
      jobs[#jobs + 1] = { id, has_turn, redis.call('XLEN', stream_of(role, id)), unpack(fields) }
    end
  end
  return { streak, jobs }
end

local memo_key = base .. 'claim:' .. worker
local memo = redis.call('GET', memo_key)
memo = memo and cmsgpack.unpack(memo)
if memo and memo.fence == fence then return describe(memo.taken) end

local function drop_if_gone(set, id)
  return redis.call('EXISTS', job_key(id)) == 0 and redis.call('ZREM', set, id)
end

local leases = pool .. ':leases'
for _, id in ipairs(may_reap and redis.call('ZRANGEBYSCORE', leases, 0, now, 'LIMIT', 0, 1000) or {}) do
  if not drop_if_gone(leases, id) then
    local was_held = redis.call('HEXISTS', job_key(id), role .. '_fence') == 1
    give_up(role, id, was_held and 'let its lease run out')
  end
end

local taken, bytes = {}, 0
local function take(queue, latest_order, has_turn)
  local set = pool .. ':' .. queue
  local id = redis.call('ZRANGEBYSCORE', set, 0, latest_order or '+inf', 'LIMIT', 0, 1)[1]
  if not id or bytes > MAX_BYTES then return false end
  if drop_if_gone(set, id) then return take(queue, latest_order, has_turn) end
  local job = job_key(id)
  redis.call('ZREM', set, id)
  redis.call('ZADD', leases, now + lease, id)
  -- The opening record is no progress: a job that kills its engine still gets that far.
  local mark = math.max(redis.call('XLEN', stream_of(role, id)), role == 'parser' and 0 or 1)
  redis.call('HSET', job, role .. '_fence', fence, role .. '_mark', mark, role .. '_owner', worker)
  if role == 'generator' then
    redis.call('HSET', job, 'state', 'running')
    redis.call('HINCRBY', job, 'attempts', 1)
  end
  bytes = bytes + redis.call('HSTRLEN', job, 'body')
  taken[#taken + 1] = { id, has_turn and 1 or 0 }
  return true
end

local function take_interactive(latest_order)
  if not take('interactive', latest_order) then return false end
  streak = redis.call('EXISTS', pool .. ':batch') == 1 and streak + 1 or 0
  return true
end

local function take_batch(has_turn)
  if not take('batch', nil, has_turn) then return false end
  streak = 0
  return true
end

if takes_suspect then take('suspects') end
while #taken < free do
  if not (streak >= BATCH_TURN - 1 and take_batch(true) or take_interactive() or take_batch()) then
    break
  end
end
while #taken < free + preemptible and take_interactive((now - PREEMPT_AFTER) * 1000) do end

if #taken > 0 then
  redis.call('SET', memo_key, cmsgpack.pack({ fence = fence, taken = taken }), 'PX', lease)
end
return describe(taken)
