-- List up to `limit` jobs from the index, newest first, that were submitted at or before `latest`,
-- in microseconds. Each row of the arguments is a scope (see index.lua), and an empty filter matches
-- all. Returns {{id, order, state, model, lane, tenant, submitted, started, ended, retried_as}...}, or
-- nil if it removed entries of expired jobs, and should be called again.
local state, model, lane, latest, limit = unpack(ARGV, 1, 5)

local found = {}
for i = 6, #ARGV do
  local scope = ARGV[i]
  for _, part in ipairs(redis.call('SMEMBERS', index_key(scope))) do
    local its_lane, its_state, its_model = part:match('^(%a+)|(%a+)|(.*)$')
    if (lane == '' or lane == its_lane) and (state == '' or state == its_state)
      and (model == '' or model == its_model) then
      local newest = redis.call(
        'ZREVRANGEBYSCORE', index_key(scope, part), latest, 0, 'WITHSCORES', 'LIMIT', 0, limit)
      for j = 1, #newest, 2 do
        found[#found + 1] = { id = newest[j], order = newest[j + 1] + 0, scope = scope, part = part }
      end
    end
  end
end
table.sort(found, function(a, b) return a.order > b.order end)

local rows, has_expired = {}, false
for i = 1, math.min(#found, limit + 0) do
  local entry = found[i]
  local fields = redis.call('HMGET', job_key(entry.id),
    'order', 'state', 'model', 'lane', 'tenant', 'submitted', 'started', 'ended', 'retried_as')
  if tonumber(fields[1]) == entry.order then
    rows[#rows + 1] = { entry.id, unpack(fields) }
  else -- housekeeping has yet to remove it, or Redis has evicted it
    remove_from_index(entry.scope, entry.part, entry.id, entry.order)
    has_expired = true
  end
end
if has_expired then return nil end
return rows
