-- Have a group on results get all stored results again. join.lua then does the work.
local group = unpack(ARGV)
if settings_of(group) then start_backfill(group) end
