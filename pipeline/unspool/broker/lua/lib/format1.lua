-- What the scripts in upgrade/ share.

-- The stream `results`, from the start of the upgrade on. It has an entry for each ended job, and
-- each subscriber group is a Redis consumer group on it.
local OLD_FEED = base .. 'upgrade:results'

-- The id of one of its entries, as a time in microseconds.
local function stamp_of(reference)
  local ms, count = reference:match('(%d+)-(%d+)')
  return ms * 1000 + count
end
