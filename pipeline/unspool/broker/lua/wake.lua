-- Interrupt a reader's blocked XREAD, so that it can send a new one that includes more streams.
local wakeup_key = unpack(ARGV)
wake(wakeup_key)
