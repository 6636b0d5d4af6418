# Prometheus alert rules for warmroute's routers. Each `runbook` names the remedy, from the root of the repository.
# Replicas of a router share a job, and raise one alert between them.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteThrash
        expr: max by (namespace, job) (avg_over_time(warmroute_thrashing[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prompts keep returning after their blocks were evicted
          runbook: docs/monitoring.md#thrash

      - alert: WarmroutePredictionDrift
        expr: max by (namespace, job, worker) (avg_over_time(warmroute_drifting[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The replies of {{ $labels.worker }} contradict its index
          runbook: docs/monitoring.md#prediction-drift

      - alert: WarmrouteStaleFeed
        expr: max by (namespace, job, worker) (warmroute_feed_stale * warmroute_ready) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes requests, but a router cannot follow its feed"
          runbook: docs/monitoring.md#stale-feed

      - alert: WarmrouteRedisDown
        expr: min by (namespace, job) (warmroute_redis_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A router cannot use Redis
          runbook: docs/monitoring.md#redis-down

      # A queue that has stopped growing because it is full shows in the wait.
      - alert: WarmrouteQueueGrowth
        expr: |
          max by (namespace, job) (
            min_over_time(warmroute_queue_length[5m]) > 0
            and (
              deriv(warmroute_queue_length[10m]) > 1 / 60
              or rate(warmroute_queue_wait_seconds_sum[5m]) / rate(warmroute_queue_wait_seconds_count[5m]) > 10
            )
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Requests arrive faster than the workers serve them
          runbook: docs/monitoring.md#queue-growth

      - alert: WarmrouteLostPin
        expr: min by (namespace, job, pin) (warmroute_pin_replicas_wanted - warmroute_pin_replicas_actual) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pin {{ $labels.pin }} is {{ $value }} short of its replicas
          runbook: docs/monitoring.md#lost-pin

      - alert: WarmrouteLostAdapter
        expr: min by (namespace, job, adapter) (warmroute_adapter_replicas_wanted - warmroute_adapter_replicas_actual) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The adapter {{ $labels.adapter }} is {{ $value }} short of its replicas
          runbook: docs/monitoring.md#lost-adapter

      - alert: WarmrouteFailedRollout
        expr: max by (namespace, job) (warmroute_rollout_failure_timestamp_seconds > 0) > time() - 3600
        labels: {severity: warning}
        annotations:
          summary: The latest revision was rolled back by its checks
          runbook: docs/monitoring.md#failed-rollout

      - alert: WarmrouteNoWorker
        expr: |
          max by (namespace, job) (warmroute_routers)
          unless on (namespace, job) (warmroute_ready == 1)
          unless on (namespace, job) (min by (namespace, job) (warmroute_model_may_scale_to_zero) == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so every request gets 503
          runbook: docs/monitoring.md#no-worker

      - alert: WarmrouteFailingRequests
        expr: |
          sum by (namespace, job) (rate(warmroute_requests_total{outcome=~"failed|broken"}[5m]))
          / sum by (namespace, job) (rate(warmroute_requests_total{outcome=~"served|failed|broken"}[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail
          runbook: docs/monitoring.md#failing-requests

      - alert: WarmrouteLongHold
        expr: max by (namespace, job, model) (warmroute_weights_held) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A model's requests have been held for new weights for ten minutes
          runbook: docs/monitoring.md#long-hold

      - alert: WarmroutePausedConversations
        expr: max by (namespace, job, model) (avg_over_time(warmroute_paused_conversations[5m])) >= 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The conversations of {{ $labels.model }} outgrow its caches, and take turns
          runbook: docs/monitoring.md#paused-conversations
