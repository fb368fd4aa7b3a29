-- Returns the live workers' announcements.
local announcements = {}
for _, name in ipairs(redis.call('ZRANGEBYSCORE', base .. 'workers', now, '+inf')) do
  announcements[#announcements + 1] = redis.call('GET', base .. 'worker:' .. name) or nil
end
return announcements
