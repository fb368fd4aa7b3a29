-- Let another subscriber of the group take an unacknowledged result at once. This sets the entry's
-- idle time to a year, so that deliver.lua finds it overdue.
local group, reference = unpack(ARGV)
local A_YEAR = 365 * 24 * 3600 * 1000
redis.pcall('XCLAIM', base .. 'results', group, 'any', 0, reference, 'IDLE', A_YEAR, 'JUSTID')
