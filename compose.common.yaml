# What compose.yaml and compose.workers.yaml share. They extend these services; do not run this file.
# Each service has its own image name, since builds of one name can collide. They share their layers.

x-service: &service
  build:
    context: .
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
  restart: unless-stopped
  init: true
  # A worker takes up to 6 s to hand its jobs over, and then its engine has to close.
  stop_grace_period: 30s
  env_file:
    - path: .env
      required: false

# No restart policy of Docker's both leaves a drained worker alone and promises to start the others
# after a reboot. So the container outlives a drained worker, and a file in it records the drain.
# A worker also exits with 0 when its container is stopped, which the trap tells apart.
x-worker: &worker
  <<: *service
  entrypoint:
    - sh
    - -c
    - |
      case "$$*" in
      *--help*) exec unspool "$$@" ;;
      generator* | parser*) ;;
      *) exec unspool "$$@" ;;
      esac
      if [ ! -e /tmp/drained ]; then
        unspool "$$@" &
        trap 'kill $$!; wait $$!; exit $$?' TERM INT
        wait $$! || exit
        touch /tmp/drained
        trap - TERM INT
      fi
      echo "This container's worker was drained. Remove the container, or recreate it."
      exec sleep infinity
    - sh

x-generator: &generator
  <<: *worker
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
  base: *service

  generator:
    <<: *generator
    image: ${IMAGE_PREFIX:-}unspool-generator:${IMAGE_TAG:-latest}
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
        EXTRA: ${GENERATOR_EXTRA-torch}
        PIP_EXTRA_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [generator, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  parser:
    <<: *worker
    image: ${IMAGE_PREFIX:-}unspool-parser:${IMAGE_TAG:-latest}
    command: [parser]
    scale: ${PARSERS:-2}
    healthcheck:
      test: [CMD, unspool, health, --role, parser]
      interval: 15s
      timeout: 15s
      start_period: 1m

  tool-executor:
    <<: *service
    image: ${IMAGE_PREFIX:-}unspool-tool-executor:${IMAGE_TAG:-latest}
    entrypoint: [python, /src/examples/tool_executor.py]

  # Replicas of one service would all get the same device, so each GPU has a service.
  generator-gpu0:
    <<: *gpu-generator
    image: ${IMAGE_PREFIX:-}unspool-generator-gpu0:${IMAGE_TAG:-latest}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  generator-gpu1:
    <<: *gpu-generator
    image: ${IMAGE_PREFIX:-}unspool-generator-gpu1:${IMAGE_TAG:-latest}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}
