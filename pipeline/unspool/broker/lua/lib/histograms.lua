-- Histograms for metrics, in the counters of lifecycle.lua. Their buckets are vLLM's, and must match
-- those in gateway/histograms.py.

local REQUEST_MS = { 300, 500, 800, 1000, 1500, 2000, 2500, 5000, 10000, 15000, 20000, 30000, 40000,
  50000, 60000, 120000, 240000, 480000, 960000, 1920000, 7680000 }
local FIRST_TOKEN_MS = { 1, 5, 10, 20, 40, 60, 80, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000,
  20000, 40000, 80000, 160000, 640000, 2560000 }
local NEXT_TOKEN_US = { 10000, 25000, 50000, 75000, 100000, 150000, 200000, 300000, 400000, 500000,
  750000, 1000000, 2500000, 5000000, 7500000, 10000000, 20000000, 40000000, 80000000 }
local TOKENS = { 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000, 50000, 100000,
  200000, 500000, 1000000 }

-- Count `value` in its bucket. One above all buckets is counted under an edge beyond the last.
local function observe(job, name, unit, edges, value)
  value = math.max(math.floor(value), 0)
  local within = edges[#edges] + 1
  for _, edge in ipairs(edges) do
    if value <= edge then
      within = edge
      break
    end
  end
  count(job.id, 1, name .. '_within_' .. unit, job.lane .. ':' .. within)
  count(job.id, string.format('%.0f', value), name .. '_' .. unit, job.lane)
end
