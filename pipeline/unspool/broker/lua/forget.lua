-- Remove a model's name, and its counters, whose fields end with that name.
local model = unpack(ARGV)

redis.call('SREM', base .. 'models', model)
redis.call('HDEL', base .. 'last_generators', model)
for _, field in ipairs(redis.call('HKEYS', base .. 'counters')) do
  if field:match('^[^|]*|[^|]*|(.*)$') == model then
    redis.call('HDEL', base .. 'counters', field)
  end
end
