-- Add a gateway's counts of HTTP responses. Each row is a field and an amount. This script is never
-- sent twice, so a lost call only loses its counts.
for i = 1, #ARGV, 2 do redis.call('HINCRBY', base .. 'http_counters', ARGV[i], ARGV[i + 1]) end
