-- Ask for room without sending the jobs. Returns what `submit` would refuse them with, or nil.
return refusal(unpack(ARGV))
