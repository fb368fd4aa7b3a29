"""The data model in Redis: deployments, shards, streams and the scripts that change them."""
