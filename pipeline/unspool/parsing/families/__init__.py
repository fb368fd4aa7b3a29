"""One scanner for each syntax in which models write calls. A format is an instance of one."""
