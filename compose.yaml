# A whole deployment on one host. docs/deployment.md explains this file, and .env.example its settings.

x-local-redis: &local-redis
  environment:
    UNSPOOL_REDIS_URL: ${UNSPOOL_REDIS_URL:-redis://redis:6379?password_file=/run/unspool/password}
  volumes:
    - redis-password:/run/unspool:ro
  depends_on:
    redis:
      condition: service_healthy

services:
  # Makes Redis a password at the first start, and writes the URL for programs on the host.
  redis-password:
    image: ${REDIS_IMAGE:-redis:8}
    network_mode: none
    environment:
      ADDRESS: ${REDIS_ADDRESS:-127.0.0.1:6479}
    entrypoint: [sh, -ec]
    command:
      - |
        case "$$ADDRESS" in
        0.0.0.0:[1-9]*) ADDRESS=127.0.0.1:$${ADDRESS##*:} ;;
        ?*:[1-9]*) ;;
        *) echo "Write REDIS_ADDRESS as IP:PORT. A port alone is open to every network."; exit 1 ;;
        esac
        cd /run/unspool
        [ -s password ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' > password
        echo "requirepass $$(cat password)" > redis.conf
        echo "redis://:$$(cat password)@$$ADDRESS" > url
    volumes:
      - redis-password:/run/unspool

  redis:
    image: ${REDIS_IMAGE:-redis:8}
    user: redis
    restart: unless-stopped
    stop_grace_period: 30s
    # With `always`, a job is on disk before its submission is answered.
    command: >
      redis-server /run/unspool/redis.conf --dir /data --save ""
      --appendonly yes --appendfsync always
      --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    ports:
      - ${REDIS_ADDRESS:-127.0.0.1:6479}:6379  # the host may have a Redis of its own on 6379
    volumes:
      - redis-password:/run/unspool:ro
      - redis:/data
    depends_on:
      redis-password:
        condition: service_completed_successfully
    healthcheck:
      test: [CMD-SHELL, REDISCLI_AUTH=$$(cat /run/unspool/password) redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 5s
      start_period: 5m  # it reads its whole log first

  # Has Redis rewrite its log, which holds the text of deleted and expired jobs until then.
  redis-rewriter:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: base}
    image: ${IMAGE_PREFIX:-}unspool-redis-rewriter:${IMAGE_TAG:-latest}
    entrypoint: [python, -m, unspool_workers.local_redis.rewriter]
    environment:
      UNSPOOL_REDIS_URL: redis://redis:6379?password_file=/run/unspool/password

  # Gateways may go without a key only while they are published to this machine alone. Otherwise
  # they and the proxy use port 8001, so that a public proxy cannot reach a gateway that is left
  # from before GATEWAY_ADDRESS changed.
  gateway:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: base}
    image: ${IMAGE_PREFIX:-}unspool-gateway:${IMAGE_TAG:-latest}
    entrypoint: [sh, -ec]
    command:
      - |
        case "${GATEWAY_ADDRESS:-127.0.0.1:8000}" in
        127.* | "[::1]:"*) port=8000; export UNSPOOL_GATEWAY_ALLOW_ANONYMOUS=1 ;;
        *) port=8001 ;;
        esac
        echo $$port > /tmp/port
        exec unspool gateway --host 0.0.0.0 --port $$port
    healthcheck:
      test:
        - CMD-SHELL
        - python -c "from urllib.request import urlopen; urlopen('http://127.0.0.1:$$(cat /tmp/port)/health')"
      interval: 15s
      timeout: 15s
      start_period: 1m

  # Holds the one published port, and passes each connection on to a gateway, unchanged.
  proxy:
    image: ${PROXY_IMAGE:-haproxy:3.2}
    user: haproxy
    restart: unless-stopped
    init: true
    stop_signal: SIGTERM  # the image's own signal waits for every stream to end
    entrypoint: [sh, -ec]
    command:
      - |
        case "${GATEWAY_ADDRESS:-127.0.0.1:8000}" in
        127.* | "[::1]:"*) port=8000 ;;
        *) port=8001 ;;
        esac
        cat > /tmp/haproxy.cfg <<END
        global
          fd-hard-limit 65536
        resolvers docker
          parse-resolv-conf
          accepted_payload_size 8192
          hold obsolete 2s
        listen gateways
          bind :8000
          mode tcp
          balance leastconn
          option redispatch 1
          timeout connect 2s
          # An answer can be silent for as long as its job waits.
          timeout client 7d
          timeout server 7d
          option tcpka
          server-template gateway 64 gateway:$$port check inter 1s resolvers docker resolve-prefer ipv4 init-addr none
        END
        exec haproxy -db -f /tmp/haproxy.cfg
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000
    depends_on:
      gateway:
        condition: service_healthy
    healthcheck:
      test:
        - CMD
        - bash
        - -ec
        - |
          exec 3<>/dev/tcp/127.0.0.1/8000
          printf 'GET /health HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3
          grep -q '^HTTP/1.. 200' <&3
      interval: 5s
      timeout: 15s
      start_period: 1m

  generator:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: generator}

  parser:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: parser}

  tool-executor:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: tool-executor}
    profiles: [executor]

  generator-gpu0:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: generator-gpu0}
    profiles: [gpu]

  generator-gpu1:
    <<: *local-redis
    extends: {file: compose.common.yaml, service: generator-gpu1}
    profiles: [gpu1]

  # Scrapes each gateway by its address, since one without a key refuses any other name.
  # Neither it nor Grafana asks for a password, so both are published to this machine alone.
  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    profiles: [monitoring]
    user: nobody
    restart: unless-stopped
    environment:
      KEY: ${PROMETHEUS_GATEWAY_KEY:-${UNSPOOL_GATEWAY_API_KEY:-none}}
    entrypoint: [sh, -ec]
    command:
      - |
        case "${GATEWAY_ADDRESS:-127.0.0.1:8000}" in
        127.* | "[::1]:"*) port=8000 ;;
        *) port=8001 ;;
        esac
        printf %s "$$KEY" > /tmp/key
        cat > /tmp/prometheus.yaml <<END
        global: {scrape_interval: 15s, evaluation_interval: 15s}
        rule_files: [/etc/unspool/alerts.yaml]
        scrape_configs:
          - job_name: unspool
            authorization: {credentials_file: /tmp/key}
            dns_sd_configs: [{names: [gateway], type: A, port: $$port, refresh_interval: 10s}]
        END
        exec prometheus --config.file=/tmp/prometheus.yaml --storage.tsdb.path=/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/chart/monitoring:/etc/unspool:ro
      - prometheus:/prometheus

  # It has no accounts and keeps nothing. Whoever reaches it can only look.
  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/unspool/dashboard.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/chart/monitoring:/etc/unspool:ro
      - ./deploy/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/unspool.yaml:ro
      - ./deploy/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/unspool.yaml:ro

volumes:
  prometheus:
  redis:
  redis-password:
  models:
