-- Returns the deployment's layout, storing the given one at first use. KEYS[1] is its key.
local layout = unpack(ARGV)
return redis.call('GET', KEYS[1]) or (redis.call('SET', KEYS[1], layout) and layout)
