-- Make a group, unless it exists. Returns its stored settings, 'again' if the script has more work
-- to do, or 'too_many' if its owner has `max_groups` already. With empty `settings` it makes none,
-- and returns nil if there is no such group.
local group, settings, max_groups = unpack(ARGV)

if continue_task(group) then return 'again' end
local stored = redis.call('HGET', GROUPS, group)
if stored or settings == '' then return stored end
if redis.call('SCARD', owned_groups_key(owner_of(group))) >= max_groups + 0 then return 'too_many' end
create_group(group, settings)
if cjson.decode(settings).start == 'oldest' then start_backfill(group) end
return continue_task(group) and 'again' or settings
