-- Returns the deployment's layout, storing the given one at first use. KEYS[1] is its key.
return redis.call('GET', KEYS[1]) or (redis.call('SET', KEYS[1], ARGV[1]) and ARGV[1])
