-- Returns a stream's length and the checksum in its last entry, whatever stands before that.
local last = redis.call('XREVRANGE', ARGV[1], '+', '-', 'COUNT', 1)[1]
return { redis.call('XLEN', ARGV[1]), last and last[2][2] or '0' }
