-- Give the subscriber groups of format 1 what they have not acknowledged, a chunk at a time. Each
-- gets these `settings`. Returns 1 if it should be called again.
local settings = unpack(ARGV)
if redis.call('EXISTS', OLD_FEED) == 0 then return 0 end

local function upgrade_group(name)
  local group, ids_key = ':' .. name, base .. 'results:missed:' .. name
  create_group(group, settings)
  local missed = redis.call('HGET', base .. 'results:missed', name)
  if missed then redis.call('HSET', group_key('figures', group), 'missed', missed) end
  if redis.call('EXISTS', ids_key) == 1 then
    redis.call('RENAME', ids_key, group_key('missed', group))
    redis.call('PERSIST', group_key('missed', group))
  end
end

local function is_after(a, b)
  local a_ms, a_count = a:match('(%d+)-(%d+)')
  local b_ms, b_count = b:match('(%d+)-(%d+)')
  return a_ms + 0 > b_ms + 0 or (a_ms == b_ms and a_count + 0 > b_count + 0)
end

local old_groups = {}
for i, fields in ipairs(redis.call('XINFO', 'GROUPS', OLD_FEED)) do
  old_groups[i] = as_table(fields)
  if not settings_of(':' .. old_groups[i].name) then upgrade_group(old_groups[i].name) end
end

local entries = #old_groups > 0 and redis.call('XRANGE', OLD_FEED, '-', '+', 'COUNT', CHUNK) or {}
for _, entry in ipairs(entries) do
  local reference, fields = entry[1], as_table(entry[2])
  local job = redis.call('HGET', job_key(fields.job), 'seed') == fields.seed and job_of(fields.job)
  for _, old in ipairs(old_groups) do
    local was_pending = redis.call('XACK', OLD_FEED, old.name, reference) == 1
    if was_pending or is_after(reference, old['last-delivered-id']) then
      local group = ':' .. old.name
      if job then add_delivery(group, job, 'result', stamp_of(reference)) else note_missed(group, fields.job) end
    end
  end
  redis.call('XDEL', OLD_FEED, reference)
end
if #entries == CHUNK then return 1 end
redis.call('UNLINK', OLD_FEED, base .. 'results:missed')
return 0
