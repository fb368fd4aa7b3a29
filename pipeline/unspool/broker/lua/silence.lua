-- Returns 1 if a worker's announcement is overdue, or was a moment ago. Then Redis may have
-- stalled, and the list of workers may lack some that are alive. Changes nothing.
if redis.call('ZCOUNT', base .. 'workers:due', 0, now) > 0 then return 1 end
return redis.call('EXISTS', base .. 'workers:silence')
