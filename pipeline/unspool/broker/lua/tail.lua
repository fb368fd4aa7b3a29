-- Returns a stream's length and the checksum in its last entry, without verifying any entry.
local stream = unpack(ARGV)
local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
return { redis.call('XLEN', stream), last and last[2][2] or '0' }
