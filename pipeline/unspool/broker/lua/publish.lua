-- Append token records for many jobs, one for each row. Returns the indexes of the refused rows.
-- `plan` is empty except with an opening record, and `last` is empty except with a closing record.

local function note_first_token(id)
  redis.call('HSET', job_key(id), 'first_token', now)
  local lane, submitted = unpack(redis.call('HMGET', job_key(id), 'lane', 'submitted'))
  local waited, bucket = now - submitted, 10
  while bucket < waited do bucket = bucket * 2 end
  count(id, 1, 'first_token_within_ms', lane .. ':' .. bucket)
  count(id, waited, 'first_token_ms', lane)
end

return for_each_job(1, 7, function(id, fence, position, sum, data, plan, last)
  local allowed = may_write('generator', id, fence, tonumber(position))
  if not allowed then return allowed end
  if last ~= '' then return append_closing(job_of(id), tonumber(position), sum, data) end
  append(tokens_key(id), position, false, sum, data)
  if position == '1' then
    redis.call('HSET', job_key(id), 'plan', plan, 'started', now)
    enqueue('parser', job_of(id))
  elseif position == '2' then
    note_first_token(id)
  end
end)
