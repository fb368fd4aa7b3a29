-- Append token records for many jobs, one for each row. Returns the indexes of the refused rows.
-- `plan` is empty except with an opening record, and `last` is empty except with a closing record.

return for_each_job(1, 7, function(id, fence, position, sum, data, plan, last)
  local allowed = may_write('generator', id, fence, tonumber(position))
  if not allowed then return allowed end
  if last ~= '' then return append_closing(job_of(id), tonumber(position), sum, data) end
  append(tokens_key(id), position, false, sum, data)
  if position == '1' then
    redis.call('HSET', job_key(id), 'plan', plan, 'started', now)
    local job = job_of(id)
    enqueue('parser', job)
    observe(job, 'queue', 'ms', REQUEST_MS, now - job.submitted)
  elseif position == '2' then
    redis.call('HSET', job_key(id), 'first_token', now)
    local job = job_of(id)
    observe(job, 'first_token', 'ms', FIRST_TOKEN_MS, now - job.submitted)
  end
end)
