-- Append entries of events for many jobs, one for each row. Returns the indexes of the refused
-- rows, and {id, story} for each job that has ended.
--
-- `note` is empty unless the entry has an event that groups can subscribe to, or the terminal
-- one: see `Note` in worker/outbox.py. `result` is empty unless it has the terminal one.
local retention_interactive, retention_batch, retention_responses = unpack(ARGV, 1, 3)
local retention =
  { interactive = retention_interactive, batch = retention_batch, responses = retention_responses }

-- Add what only Redis knows to the result's JSON object. It is joined as text, because decoding and
-- encoding it with cjson would change the numbers in its `metadata`.
local function completed(result, job)
  local attempts, started, first_token, ended, generator, versions = unpack(redis.call('HMGET',
    job_key(job.id), 'attempts', 'started', 'first_token', 'ended', 'generator_owner', 'versions'))
  local function seconds(ms) return ms and string.format('%.3f', ms / 1000) or 'null' end
  local function text(value) return value and value ~= '' and cjson.encode(value) or 'null' end
  return result:sub(1, -2) .. string.format(
    ',"attempts":%d,"timings":'
      .. '{"submitted_at":%s,"started_at":%s,"first_token_at":%s,"ended_at":%s}'
      .. ',"tenant":%s,"generator":%s,"model_versions":%s}',
    attempts, seconds(job.submitted), seconds(started), seconds(first_token), seconds(ended),
    text(job.tenant), text(generator), versions or '[]')
end

-- A job gets its result once, however many workers it had. So each job is counted exactly once.
local function count_job(job, summary)
  local id, lane = job.id, job.lane
  count(id, 1, 'jobs', lane .. ':' .. summary.status)
  count(id, summary.tokens, 'tokens', lane)
  if summary.prompt_tokens > 0 then count(id, summary.prompt_tokens, 'prompt_tokens', lane) end
  if summary.cached_tokens > 0 then count(id, summary.cached_tokens, 'cached_tokens', lane) end
  if summary.calls > 0 then
    count(id, summary.calls, 'tool_calls', summary.tool_format)
    count(id, summary.broken_calls, 'broken_tool_calls', summary.tool_format)
  end
  if summary.code then count(id, 1, 'failures', summary.code) end
  if summary.status == 'finished' then
    local first_token, ended = unpack(redis.call('HMGET', job_key(id), 'first_token', 'ended'))
    observe(job, 'total', 'ms', REQUEST_MS, ended - job.submitted)
    observe(job, 'prompt', 'length', TOKENS, summary.prompt_tokens)
    if first_token and summary.tokens > 1 then
      observe(job, 'next_token', 'us', NEXT_TOKEN_US, (ended - first_token) * 1000 / (summary.tokens - 1))
    end
  end
  charge_rest(job, summary.prompt_tokens, summary.tokens)
  if job.tenant == '' then return end
  redis.call('ZADD', base .. 'tenants_seen', now, job.tenant)
  for field, amount in pairs({
    ['jobs|' .. summary.status] = 1,
    ['tokens|prompt'] = summary.prompt_tokens,
    ['tokens|completion'] = summary.tokens,
  }) do
    redis.call('HINCRBY', base .. 'tenant_counters', field .. '|' .. job.tenant, amount)
  end
end

-- Store the result, pass it to the groups, update the counters, and start the job's retention.
local function store_result(id, summary, result)
  close(id, 'failed', 'parser_error', '') -- stops the generator, if the parser failed mid-job
  local job, key = job_of(id), job_key(id)
  leave_pool('generator', job) -- a job with a result is in no pool, whoever closed it
  leave_pool('parser', job)
  local dead_cause, is_unwanted, has_note =
    unpack(redis.call('HMGET', key, 'dead_cause', 'is_unwanted', 'note'))
  local kind = has_note and 'responses' or job.lane
  local retained_until = now + setting('retention_' .. kind, retention[kind]) * 1000
  if dead_cause then redis.call('ZADD', base .. 'dead', retained_until, id) end
  redis.call('HSET', key, 'result', completed(result, job))
  set_state(job, summary.status)
  count_job(job, summary)
  local stamp = next_stamp()
  feed_result(job, stamp)
  retain(job, stamp, retained_until, is_unwanted)
end

local stories = {}
local refused = for_each_job(4, 7, function(id, fence, position, sum, data, note, result)
  local allowed = may_write('parser', id, fence, tonumber(position))
  if not allowed then return allowed end
  local is_last = result ~= ''
  note = (is_last or (has_groups and note ~= '')) and cjson.decode(note)
  local has_failed = is_last and note.summary.status == 'failed'
  if not has_failed and redis.call('XLEN', tokens_key(id)) < tonumber(position) then
    requeue('parser', id) -- Redis lost the record that these events came from
    return false
  end
  append(events_key(id), position, is_last, sum, data)
  if note and has_groups then feed_events(job_of(id), note) end
  if #watchers > 0 then feed_watchers(id, position, sum, data, is_last) end
  if is_last then
    store_result(id, note.summary, result)
    stories[#stories + 1] = { id, story_of(id) }
  end
end)
return { refused, stories }
