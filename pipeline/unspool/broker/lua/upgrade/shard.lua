-- Start a shard's upgrade from format 1. The rows are pairs of a model's name and its pool.
--
-- A process of format 1 checks the format only when it connects, and brings its own scripts. So the
-- keys that its submit, claim and deliver scripts read first are given the wrong type here. Those scripts
-- then fail before they write anything.
local REFUSAL = 'This key stops processes of format 1. Do not delete it.'

if redis.call('TYPE', base .. 'settings').ok == 'hash' then
  redis.call('RENAME', base .. 'settings', base .. 'config')
end
redis.call('SET', base .. 'settings', REFUSAL)
redis.call('SET', base .. 'parsers:roll:expiries', REFUSAL)
for i = 1, #ARGV, 2 do
  redis.call('SADD', base .. 'models', ARGV[i]) -- format 1 kept these on the first shard alone
  redis.call('SET', base .. ARGV[i + 1] .. ':roll:expiries', REFUSAL)
end
if redis.call('TYPE', base .. 'results').ok == 'stream' then
  redis.call('RENAME', base .. 'results', OLD_FEED)
end
redis.call('SET', base .. 'results', REFUSAL)
redis.call('DEL', base .. 'results:expiry')
