-- Return the generator that a job should prefer, or ''. The rows are the hashes of its earlier turns,
-- the latest first. store/affinity.py explains them, and the `opening`.
local opening, ttl = unpack(ARGV, 1, 2)

-- An opening that more jobs share is a popular prompt. Every generator soon has that in its cache,
-- and sending all its jobs to one of them would only make them wait.
local MAX_USES = 8

for i = 3, #ARGV do
  local generator = redis.call('GET', base .. 'turn:' .. ARGV[i])
  if generator then return generator end
end
if opening == '' then return '' end
local uses = redis.call('INCR', base .. 'opening_uses:' .. opening)
redis.call('PEXPIRE', base .. 'opening_uses:' .. opening, ttl)
return uses <= MAX_USES and redis.call('GET', base .. 'turn:' .. opening) or ''
