-- Record that results have been read. Each row is a job's id and its checksum seed.
for i = 1, #ARGV, 2 do
  local id, seed = ARGV[i], ARGV[i + 1]
  if redis.call('HGET', job_key(id), 'seed') == seed then mark_read(job_of(id)) end
end
