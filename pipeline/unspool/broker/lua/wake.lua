-- Interrupt a reader's blocked XREAD, so that it can name more streams.
ring(ARGV[1])
