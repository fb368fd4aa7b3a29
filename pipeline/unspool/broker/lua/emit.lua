-- Append entries of events for many jobs, one for each row. Returns the indexes of the refused
-- rows. `summary` and `result` are empty unless the entry has the job's terminal event.
local retention_interactive, retention_batch = unpack(ARGV, 1, 2)
local retention = { interactive = retention_interactive, batch = retention_batch }

-- Add `attempts` and `timings`, which are kept in the job's hash, to the result's JSON object.
local function with_timings(result, id)
  local attempts, submitted, started, first_token, ended = unpack(redis.call(
    'HMGET', job_key(id), 'attempts', 'submitted', 'started', 'first_token', 'ended'))
  local function seconds(ms) return ms and string.format('%.3f', ms / 1000) or 'null' end
  return result:sub(1, -2) .. string.format(
    ',"attempts":%d,"timings":'
      .. '{"submitted_at":%s,"started_at":%s,"first_token_at":%s,"ended_at":%s}}',
    attempts, seconds(submitted), seconds(started), seconds(first_token), seconds(ended))
end

-- Store the result, add the job to the feed, update the counters, and set the job's keys to expire.
local function store_result(id, summary, result)
  local job = job_key(id)
  close(id, 'failed', 'parser_error', '') -- stops the generator, if the parser failed mid-job
  leave_pool('parser', id)
  local lane, seed, dead_cause = unpack(redis.call('HMGET', job, 'lane', 'seed', 'dead_cause'))
  local expiry = now + setting('retention_' .. lane, retention[lane]) * 1000
  local reference = redis.call('XADD', base .. 'results', '*', 'job', id, 'seed', seed)
  redis.call('ZADD', base .. 'results:expiry', expiry, reference)
  if dead_cause then redis.call('ZADD', base .. 'dead', expiry, id) end
  redis.call('HSET', job,
    'state', summary.status, 'result', with_timings(result, id), 'reference', reference)
  count(id, 1, 'jobs', lane .. ':' .. summary.status)
  count(id, summary.tokens, 'tokens', lane)
  if summary.calls > 0 then
    count(id, summary.calls, 'tool_calls', summary.tool_format)
    count(id, summary.broken_calls, 'broken_tool_calls', summary.tool_format)
  end
  for _, key in ipairs({ job, tokens_key(id), events_key(id) }) do
    redis.call('PEXPIREAT', key, expiry)
  end
end

return for_each_job(3, 7, function(id, fence, position, sum, data, summary, result)
  local allowed = may_write('parser', id, fence, tonumber(position))
  if not allowed then return allowed end
  summary = summary ~= '' and cjson.decode(summary)
  local has_failed = summary and summary.status == 'failed'
  if not has_failed and redis.call('XLEN', tokens_key(id)) < tonumber(position) then
    requeue('parser', id) -- Redis lost the record that these events came from
    return false
  end
  append(events_key(id), position, summary, sum, data)
  if summary then store_result(id, summary, result) end
end)
