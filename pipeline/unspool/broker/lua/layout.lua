-- Store `layout` if the stored one is `expected`, where '' means none. Returns the layout that is
-- stored afterwards. KEYS[1] is its key.
local layout, expected = unpack(ARGV)
local stored = redis.call('GET', KEYS[1]) or ''
if stored ~= expected then return stored end
redis.call('SET', KEYS[1], layout)
return layout
