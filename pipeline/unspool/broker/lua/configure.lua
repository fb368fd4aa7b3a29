-- Store settings, given as names and values. A full Redis would refuse a plain HSET.
redis.call('HSET', base .. 'settings', unpack(ARGV))
