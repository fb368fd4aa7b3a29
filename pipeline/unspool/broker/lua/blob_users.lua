-- For each row, a blob's digest, returns how many jobs use that blob, or -1 if it is not stored.
local tenant = unpack(ARGV, 1, 1)

local counts = {}
for i = 2, #ARGV do
  local blob = blob_key(tenant, ARGV[i])
  counts[i - 1] = redis.call('EXISTS', blob) == 1 and redis.call('ZCARD', blob .. ':users') or -1
end
return counts
