# Every gateway reports the whole deployment, so each rule takes the `max` over them before any `sum`.
# The rules expect the scrape job to be called unspool. The chart puts its own job's name in.
groups:
  - name: unspool
    rules:
      - alert: UnspoolNoMetrics
        expr: absent(unspool_shards_away{job="unspool"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No gateway gives metrics, so no other alert can fire.
          description: Redis or every gateway is down, or the scraper's key is wrong or a tenant's.

      - alert: UnspoolNoParser
        expr: max by (namespace, job) (unspool_workers{job="unspool", role="parser"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No parser is alive, so no job gets its answer.
          description: Start a parser, or see its log.

      # A model may be scaled to zero, so this needs waiting jobs, and leaves time to load.
      - alert: UnspoolNoGenerator
        expr: >-
          max by (namespace, job, model) (unspool_queued_jobs{job="unspool", model!="(unserved)"}) > 0
          and max by (namespace, job, model) (unspool_workers{job="unspool", role="generator"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait for {{ $labels.model }}, which has no generator.
          description: Start a generator, or see its log.

      # A plain request that gets 503 leaves no job waiting, so the rule above does not see it.
      - alert: UnspoolRequestsRefused
        expr: >-
          max by (namespace, job, model) (increase(unspool_refusals_total{job="unspool", code="no_generator"}[15m])) > 0
          and max by (namespace, job, model) (unspool_workers{job="unspool", role="generator"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.model }} get 503, since it has no generator.
          description: Start a generator, or see its log. If the model is retired, `unspool forget` it.

      - alert: UnspoolUnknownModel
        expr: max by (namespace, job) (unspool_queued_jobs{job="unspool", model="(unserved)"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait for a model that no generator has ever served.
          description: "`unspool status` names it. A producer may have misspelt it."

      - alert: UnspoolQueueSlow
        expr: >-
          max by (namespace, job, model) (unspool_queue_oldest_seconds{job="unspool", lane="interactive"}) > 30
          and max by (namespace, job, model) (unspool_workers{job="unspool", role="generator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Interactive jobs for {{ $labels.model }} wait for over 30 s.
          description: Add generators, unless the jobs wait for their tenant's max_running.

      - alert: UnspoolParsersBehind
        expr: >-
          max by (namespace, job) (unspool_parser_oldest_seconds{job="unspool"}) > 10
          or max by (namespace, job) (unspool_parser_unparsed_records{job="unspool"})
          > 100 + 10 * sum by (namespace, job) (max by (namespace, job, model, lane) (unspool_running_jobs{job="unspool"}))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The parsers do not keep up with the generators.
          description: Add parsers.

      - alert: UnspoolLaneClosed
        expr: max by (namespace, job) (unspool_lane_closed{job="unspool", lane="interactive"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Redis is too full for new interactive jobs.
          description: Raise its maxmemory, or keep less with `unspool config`.

      # A large batch closes its lane in the ordinary course, and waits.
      - alert: UnspoolBatchLaneClosed
        expr: max by (namespace, job) (unspool_lane_closed{job="unspool", lane="batch"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Redis is too full for new batch jobs.
          description: Raise its maxmemory, or keep less with `unspool config`.

      - alert: UnspoolShardAway
        expr: max by (namespace, job) (unspool_shards_away{job="unspool"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A shard does not answer, and its jobs wait.
          description: Check the Redis cluster's primaries.

      - alert: UnspoolJobsFailing
        expr: >-
          sum by (namespace, job, model) (max by (namespace, job, model, code) (rate(unspool_failures_total{job="unspool", code!~"invalid_request|prompt_too_long"}[10m])))
          / sum by (namespace, job, model) (max by (namespace, job, model, lane, status) (rate(unspool_jobs_total{job="unspool"}[10m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the jobs for {{ $labels.model }} fail, through no fault of their own.
          description: "`unspool jobs --state failed` finds them, and `unspool inspect` says why."

      # An open dashboard asks for the status and the models every second, which would hide the rest.
      - alert: UnspoolGatewayErrors
        expr: >-
          sum by (namespace, job) (max by (namespace, job, route, status) (rate(unspool_http_requests_total{job="unspool", route=~"/v1/.*", route!~"/v1/(status|models)", status=~"5.."}[5m])))
          / sum by (namespace, job) (max by (namespace, job, route, status) (rate(unspool_http_requests_total{job="unspool", route=~"/v1/.*", route!~"/v1/(status|models)"}[5m])))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of API requests get a 5xx.
          description: See the gateways' logs, and whether each model has a generator.

      # One death moves many jobs at once, and has left this window before the alert would fire.
      - alert: UnspoolWorkersDying
        expr: max by (namespace, job, model, role) (increase(unspool_takeovers_total{job="unspool"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs for {{ $labels.model }} keep losing their {{ $labels.role }}.
          description: Workers die or stall. See their logs, and their memory limits.

      - alert: UnspoolDeadLetters
        expr: max by (namespace, job) (unspool_dead_letters{job="unspool"}) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs were given up because they kept killing workers.
          description: "`unspool dead` lists them. Retry or delete them."

      - alert: UnspoolBrokenToolCalls
        expr: >-
          max by (namespace, job, model, format) (rate(unspool_broken_tool_calls_total{job="unspool"}[15m]))
          / max by (namespace, job, model, format) (rate(unspool_tool_calls_total{job="unspool"}[15m]))
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 20% of the tool calls of {{ $labels.model }} are malformed.
          description: Check its --tool-call-parser.

      - alert: UnspoolGroupBehind
        expr: max by (namespace, job, group, owner) (unspool_group_oldest_seconds{job="unspool"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The subscriber group {{ $labels.group }} is over 15 minutes behind.
          description: Redis keeps what it has not acknowledged. Start subscribers, or remove it.

      - alert: UnspoolGroupMissed
        expr: max by (namespace, job, group, owner) (increase(unspool_group_missed_total{job="unspool"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Deliveries expired before the group {{ $labels.group }} acknowledged them.
          description: Start subscribers, or raise `unspool config --retention-unread`.
