-- Note that the operator accepts a lossy Redis, for ARGV[1] milliseconds. KEYS[1] is the note's key.
redis.call('SET', KEYS[1], 1, 'PX', ARGV[1])
