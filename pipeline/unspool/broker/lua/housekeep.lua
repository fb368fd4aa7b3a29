-- Fail the jobs that are past their timeout, and remove expired dead letters and feed entries. One
-- call does a limited amount of work, and returns 1 if it should be called again at once.

local overdue = redis.call('ZRANGEBYSCORE', base .. 'timeouts', 0, now, 'LIMIT', 0, 200)
for _, id in ipairs(overdue) do
  redis.call('ZREM', base .. 'timeouts', id)
  pcall(close, id, 'failed', 'timeout', 'The job did not end within its `timeout`.')
end
redis.call('ZREMRANGEBYSCORE', base .. 'dead', 0, now)
return (drop_expired_references() or #overdue == 200) and 1 or 0
