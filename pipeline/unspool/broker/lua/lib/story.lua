-- What became of a job, as `Story` in store/stories.py reads it. Times are in ms.
local function story_of(id)
  return redis.call('HMGET', job_key(id), 'state', 'submitted', 'started', 'first_token', 'ended',
    'attempts', 'earlier_attempts', 'generator_owner', 'taken', 'generator_from', 'trace')
end
