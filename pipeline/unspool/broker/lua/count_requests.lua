-- Add a gateway's counts. Each row is the name of a hash, a field and an amount. If the reply is
-- lost, the gateway sends the counts again, so in an outage some may count twice.
for i = 1, #ARGV, 3 do redis.call('HINCRBY', base .. ARGV[i], ARGV[i + 1], ARGV[i + 2]) end
