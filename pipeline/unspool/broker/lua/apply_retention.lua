-- Apply a changed `retention_unread` to what is stored already. `set` is 'unread' or 'deliveries'.
-- Returns the cursor for the next call, which is 0 at the end.
local set, cursor = unpack(ARGV)

local next_cursor, members = unpack(redis.call('ZSCAN', base .. set, cursor, 'COUNT', CHUNK))
for member, since in pairs(as_table(members)) do
  if set == 'deliveries' then
    local key = hash_of(member)
    if key then update_ttl(key) end
  elseif job_from(member) then
    local id = member:match('^%S+')
    local retained_until = redis.call('HGET', job_key(id), 'retained_until')
    set_expiry(id, member, math.max(retained_until, since + retention_unread()))
  end
end
return next_cursor
