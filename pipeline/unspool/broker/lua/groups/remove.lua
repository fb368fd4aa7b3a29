-- Remove a group. join.lua then clears its deliveries.
local group = unpack(ARGV)

local settings = settings_of(group)
if not settings then return end
redis.call('HDEL', GROUPS, group)
redis.call('SREM', owned_groups_key(owner_of(group)), group)
for _, scope in ipairs(settings.scopes) do
  redis.call('HDEL', subscribed_groups_key(settings.on, scope), group)
end
redis.call('HSET', GROUP_TASKS, group, 'clear')
wake_group(group)
