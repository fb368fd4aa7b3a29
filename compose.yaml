# docs/deployment.md explains this file, and .env.example its settings.

x-service: &service
  restart: unless-stopped
  init: true
  # A worker takes up to 6 s to hand its jobs over, and then its engine has to close.
  stop_grace_period: 30s
  env_file:
    - path: .env
      required: false
  environment:
    UNSPOOL_REDIS_URL: ${UNSPOOL_REDIS_URL:-redis://redis:6379}
  depends_on:
    redis:
      condition: service_healthy

x-light-build: &light-build
  context: .
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}

x-generator: &generator
  <<: *service
  volumes:
    - models:/models
  healthcheck:
    test: [CMD, unspool, health, --role, generator]
    interval: 15s
    timeout: 15s
    start_period: 30m  # the first start downloads the model

x-gpu-generator: &gpu-generator
  <<: *generator
  build:
    context: .
    args:
      BASE_IMAGE: ${GPU_BASE_IMAGE:-vllm/vllm-openai:v0.35.0}
      EXTRA: vllm
  command: generator ${GPU_MODEL:-Qwen/Qwen3-8B} --engine vllm ${VLLM_OPTIONS:-}
  shm_size: 8gb

services:
  redis:
    image: ${REDIS_IMAGE:-redis:8}
    user: redis
    restart: unless-stopped
    stop_grace_period: 30s
    # It has no password, so it is not published: only this file's services can reach it.
    command: >
      redis-server --dir /data --appendonly yes --save "" --protected-mode no
      --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 5s
      start_period: 5m  # it reads its whole log first

  generator:
    <<: *generator
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
        EXTRA: ${GENERATOR_EXTRA-torch}
        PIP_EXTRA_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [generator, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  parser:
    <<: *service
    build: *light-build
    command: [parser]
    scale: ${PARSERS:-2}
    healthcheck:
      test: [CMD, unspool, health, --role, parser]
      interval: 15s
      timeout: 15s
      start_period: 1m

  gateway:
    <<: *service
    build: *light-build
    command: [gateway, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/health")
      interval: 15s
      timeout: 15s
      start_period: 1m

  # Replicas of one service would all get the same device, so each GPU has a service.
  generator-gpu0:
    <<: *gpu-generator
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  generator-gpu1:
    <<: *gpu-generator
    profiles: [gpu1]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

volumes:
  redis:
  models:
