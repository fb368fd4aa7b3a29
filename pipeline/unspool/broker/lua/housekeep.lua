-- End overdue jobs and forget expired ones. Returns 1 if there is more to do at once.

local overdue = redis.call('ZRANGEBYSCORE', base .. 'timeouts', 0, now, 'LIMIT', 0, 200)
for _, id in ipairs(overdue) do
  redis.call('ZREM', base .. 'timeouts', id)
  pcall(close, id, 'failed', 'timeout', 'The job did not end within its `timeout`.')
end
redis.call('ZREMRANGEBYSCORE', base .. 'dead', 0, now)
return (drop_expired_references() or #overdue == 200) and 1 or 0
