-- Interrupt a reader's blocked XREAD, so that it can name more streams.
local wakeup_key = unpack(ARGV)
wake(wakeup_key)
