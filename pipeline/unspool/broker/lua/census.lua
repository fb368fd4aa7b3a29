-- Count the jobs in each pool that ARGV names. Changes nothing.
-- Returns {{lane...} for each pool, the number of live jobs in other pools, parser lag, the number
-- of dead letters, {name, queued, running} for each tenant, the number of unread results}.
-- A lane is {name, queued jobs, the oldest one's age in ms, running jobs}. Parser
-- lag is {jobs waiting for a parser, the longest wait in ms, unparsed records of leased jobs}.

local function first_of(set)
  local id, order = unpack(redis.call('ZRANGE', set, 0, 0, 'WITHSCORES'))
  return id, id and now - math.floor(order / 1000) or 0
end

local pools, other_jobs = {}, redis.call('ZCARD', base .. 'timeouts')
for i, name in ipairs(ARGV) do
  local pool, lanes = base .. name .. ':', {}
  for _, lane in ipairs({ 'interactive', 'batch' }) do
    local _, age = first_of(pool .. lane)
    lanes[lane] = { lane, redis.call('ZCARD', pool .. lane), age, 0 }
    other_jobs = other_jobs - lanes[lane][2]
  end
  for id, score in pairs(as_table(redis.call('ZRANGE', pool .. 'leases', 0, -1, 'WITHSCORES'))) do
    local lane, submitted, fence =
      unpack(redis.call('HMGET', job_key(id), 'lane', 'submitted', 'generator_fence'))
    local counts = lanes[lane]
    if counts then
      other_jobs = other_jobs - 1
      if fence and tonumber(score) > now then
        counts[4] = counts[4] + 1
      else -- no worker has a valid lease on it, so it counts as queued
        counts[2], counts[3] = counts[2] + 1, math.max(counts[3], now - submitted)
      end
    end
  end
  pools[i] = { lanes.interactive, lanes.batch }
end

local waiting, longest_wait, records = 0, 0, 0
for _, set in ipairs({ 'interactive', 'batch', 'suspects' }) do
  waiting = waiting + redis.call('ZCARD', base .. 'parsers:' .. set)
  local id = first_of(base .. 'parsers:' .. set)
  if id then
    local started, ended = unpack(redis.call('HMGET', job_key(id), 'started', 'ended'))
    longest_wait = math.max(longest_wait, now - (started or ended or now))
  end
end
for _, id in ipairs(redis.call('ZRANGE', base .. 'parsers:leases', 0, -1)) do
  records = records
    + math.max(redis.call('XLEN', tokens_key(id)) - redis.call('XLEN', events_key(id)), 0)
end

local tenants = {}
for i, tenant in ipairs(redis.call('HKEYS', base .. 'tenant_bytes')) do
  tenants[i] = {
    tenant,
    redis.call('SCARD', tenant_key(tenant, 'queued')),
    redis.call('SCARD', tenant_key(tenant, 'running')),
  }
end

local dead = redis.call('ZCOUNT', base .. 'dead', now, '+inf')
return { pools, other_jobs, { waiting, longest_wait, records }, dead, tenants, redis.call('ZCARD', base .. 'unread') }
