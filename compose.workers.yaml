# Only workers, for a Redis on another host. docs/deployment.md explains this file.

name: unspool-workers

x-remote-redis: &remote-redis
  environment:
    UNSPOOL_REDIS_URL: ${UNSPOOL_REDIS_URL:?set it in .env, to the URL of the Redis on the main host}

services:
  generator:
    <<: *remote-redis
    extends: {file: compose.common.yaml, service: generator}

  parser:
    <<: *remote-redis
    extends: {file: compose.common.yaml, service: parser}

  tool-executor:
    <<: *remote-redis
    extends: {file: compose.common.yaml, service: tool-executor}
    profiles: [executor]

  generator-gpu0:
    <<: *remote-redis
    extends: {file: compose.common.yaml, service: generator-gpu0}
    profiles: [gpu]

  generator-gpu1:
    <<: *remote-redis
    extends: {file: compose.common.yaml, service: generator-gpu1}
    profiles: [gpu1]

volumes:
  models:
