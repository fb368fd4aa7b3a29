"""One class, with its scanner, for each syntax of calls. A tool format is an instance of one."""
