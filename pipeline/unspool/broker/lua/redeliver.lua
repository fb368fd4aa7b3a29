-- Let the rest of a group take a result at once, by making its delivery look long overdue.
local group, reference = unpack(ARGV)
local A_YEAR = 365 * 24 * 3600 * 1000
redis.pcall('XCLAIM', base .. 'results', group, 'any', 0, reference, 'IDLE', A_YEAR, 'JUSTID')
