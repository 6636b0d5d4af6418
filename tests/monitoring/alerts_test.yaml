# For `promtool test rules`. In each case the job `bad` must raise the alert, and no other job may.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: lasting thrash fires though it flickers, and a burst does not
    interval: 1m
    input_series:
      - {series: 'warmroute_thrashing{job="bad",instance="a"}', values: 1x6 0 1x6 0 1x6}
      - {series: 'warmroute_thrashing{job="bad",instance="b"}', values: 0x22}
      - {series: 'warmroute_thrashing{job="burst"}', values: 0x10 1x3 0x8}
    alert_rule_test:
      - {eval_time: 9m, alertname: WarmrouteThrash}
      - eval_time: 15m
        alertname: WarmrouteThrash
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations:
              summary: Prompts keep returning after their blocks were evicted
              runbook: docs/monitoring.md#thrash

  - name: lasting drift names its worker
    interval: 1m
    input_series:
      - {series: 'warmroute_drifting{job="bad",worker="w1"}', values: 1x10 0x10}
      - {series: 'warmroute_drifting{job="bad",worker="w2"}', values: 0x4 1 0x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: WarmroutePredictionDrift}
      - {eval_time: 16m, alertname: WarmroutePredictionDrift}
      - eval_time: 6m
        alertname: WarmroutePredictionDrift
        exp_alerts:
          - exp_labels: {job: bad, worker: w1, severity: warning}
            exp_annotations:
              summary: The replies of w1 contradict its index
              runbook: docs/monitoring.md#prediction-drift

  - name: a stale feed fires only for a worker that takes requests
    interval: 1m
    input_series:
      - {series: 'warmroute_feed_stale{job="bad",worker="w1"}', values: 1x5}
      - {series: 'warmroute_ready{job="bad",worker="w1"}', values: 1x5}
      - {series: 'warmroute_feed_stale{job="bad",worker="down"}', values: 1x5}
      - {series: 'warmroute_ready{job="bad",worker="down"}', values: 0x5}
      - {series: 'warmroute_feed_stale{job="bad",worker="well"}', values: 0x5}
      - {series: 'warmroute_ready{job="bad",worker="well"}', values: 1x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: WarmrouteStaleFeed}
      - eval_time: 3m
        alertname: WarmrouteStaleFeed
        exp_alerts:
          - exp_labels: {job: bad, worker: w1, severity: warning}
            exp_annotations:
              summary: w1 takes requests, but a router cannot follow its feed
              runbook: docs/monitoring.md#stale-feed

  - name: one router without Redis is enough, and a failover is not
    interval: 1m
    input_series:
      - {series: 'warmroute_redis_up{job="bad",instance="a"}', values: 1 0x4 1x3}
      - {series: 'warmroute_redis_up{job="bad",instance="b"}', values: 1x9}
      - {series: 'warmroute_redis_up{job="failover"}', values: 1x3 0 1x4}
    alert_rule_test:
      - {eval_time: 7m, alertname: WarmrouteRedisDown}
      - eval_time: 4m
        alertname: WarmrouteRedisDown
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations: {summary: A router cannot use Redis, runbook: "docs/monitoring.md#redis-down"}

  - name: a growing queue fires, and a short, shrinking or emptying one does not
    interval: 1m
    input_series:
      - {series: 'warmroute_queue_length{job="bad"}', values: 0+20x15}
      - {series: 'warmroute_queue_length{job="short"}', values: 3x15}
      - {series: 'warmroute_queue_wait_seconds_sum{job="short"}', values: 0+60x15}
      - {series: 'warmroute_queue_wait_seconds_count{job="short"}', values: 0+60x15}
      - {series: 'warmroute_queue_length{job="shrinking"}', values: 400-20x15}
      - {series: 'warmroute_queue_length{job="bursts"}', values: 0 9 0 30 0 50 0 70 0 90 0 99 0}
    alert_rule_test:
      - {eval_time: 5m, alertname: WarmrouteQueueGrowth}
      - &queue_fires
        eval_time: 11m
        alertname: WarmrouteQueueGrowth
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations:
              summary: Requests arrive faster than the workers serve them
              runbook: docs/monitoring.md#queue-growth

  - name: a full queue fires though it cannot grow
    interval: 1m
    input_series:
      - {series: 'warmroute_queue_length{job="bad"}', values: 4096x15}
      - {series: 'warmroute_queue_wait_seconds_sum{job="bad"}', values: 0+3000x15}
      - {series: 'warmroute_queue_wait_seconds_count{job="bad"}', values: 0+60x15}
    alert_rule_test: [*queue_fires]

  - name: a pin that stays short fires, and one that is warmed again does not
    interval: 1m
    input_series:
      - {series: 'warmroute_pin_replicas_wanted{job="bad",pin="support"}', values: 3x10}
      - {series: 'warmroute_pin_replicas_actual{job="bad",pin="support"}', values: 3 1x9}
      - {series: 'warmroute_pin_replicas_wanted{job="bad",pin="mended"}', values: 2x10}
      - {series: 'warmroute_pin_replicas_actual{job="bad",pin="mended"}', values: 2x4 1 1 1 2x2}
    alert_rule_test:
      - {eval_time: 4m, alertname: WarmrouteLostPin}
      - eval_time: 7m
        alertname: WarmrouteLostPin
        exp_alerts:
          - exp_labels: {job: bad, pin: support, severity: warning}
            exp_annotations:
              summary: The pin support is 2 short of its replicas
              runbook: docs/monitoring.md#lost-pin

  - name: a failed rollout fires at once, for an hour or until the next revision
    interval: 1m
    input_series:
      - {series: 'warmroute_rollout_failure_timestamp_seconds{job="bad"}', values: 0 0 120x70}
      - {series: 'warmroute_rollout_failure_timestamp_seconds{job="superseded"}', values: 60 0x70}
    alert_rule_test:
      - {eval_time: 1m, alertname: WarmrouteFailedRollout}
      - {eval_time: 63m, alertname: WarmrouteFailedRollout}
      - eval_time: 2m
        alertname: WarmrouteFailedRollout
        exp_alerts:
          - exp_labels: {job: bad, severity: warning}
            exp_annotations:
              summary: The latest revision was rolled back by its checks
              runbook: docs/monitoring.md#failed-rollout

  - name: no ready worker fires, also once the last one has left
    interval: 1m
    input_series:
      - {series: 'warmroute_routers{job="bad"}', values: 1x10}
      - {series: 'warmroute_ready{job="bad",worker="w1"}', values: 1 0 0 stale}
      - {series: 'warmroute_routers{job="half"}', values: 1x10}
      - {series: 'warmroute_ready{job="half",worker="w1"}', values: 0x10}
      - {series: 'warmroute_ready{job="half",worker="w2"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: WarmrouteNoWorker}
      - eval_time: 4m
        alertname: WarmrouteNoWorker
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations:
              summary: No worker is ready, so every request gets 503
              runbook: docs/monitoring.md#no-worker

  - name: failures fire, and refusals or a rare failure do not
    interval: 1m
    input_series:
      - {series: 'warmroute_requests_total{job="bad",outcome="served"}', values: 0+90x10}
      - {series: 'warmroute_requests_total{job="bad",outcome="broken"}', values: 0+10x10}
      - {series: 'warmroute_requests_total{job="fine",outcome="served"}', values: 0+99x10}
      - {series: 'warmroute_requests_total{job="fine",outcome="failed"}', values: 0+1x10}
      - {series: 'warmroute_requests_total{job="fine",outcome="refused"}', values: 0+50x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: WarmrouteFailingRequests}
      - eval_time: 6m
        alertname: WarmrouteFailingRequests
        exp_alerts:
          - exp_labels: {job: bad, severity: critical}
            exp_annotations:
              summary: Over 5% of requests fail
              runbook: docs/monitoring.md#failing-requests

  - name: a hold fires once it lasts
    interval: 1m
    input_series:
      - {series: 'warmroute_weights_held{job="bad",model="m"}', values: 1x12}
      - {series: 'warmroute_weights_held{job="short",model="m"}', values: 1x5 0 1x6}
    alert_rule_test:
      - {eval_time: 9m, alertname: WarmrouteLongHold}
      - eval_time: 11m
        alertname: WarmrouteLongHold
        exp_alerts:
          - exp_labels: {job: bad, model: m, severity: critical}
            exp_annotations:
              summary: A model's requests have been held for new weights for ten minutes
              runbook: docs/monitoring.md#long-hold

  - name: lasting pauses fire, and a burst does not
    interval: 1m
    input_series:
      - {series: 'warmroute_paused_conversations{job="bad",model="m"}', values: 4x8 0 4x8}
      - {series: 'warmroute_paused_conversations{job="burst",model="m"}', values: 9x3 0x14}
    alert_rule_test:
      - {eval_time: 14m, alertname: WarmroutePausedConversations}
      - eval_time: 17m
        alertname: WarmroutePausedConversations
        exp_alerts:
          - exp_labels: {job: bad, model: m, severity: warning}
            exp_annotations:
              summary: The conversations of m outgrow its caches, and take turns
              runbook: docs/monitoring.md#paused-conversations

  - name: an adapter that stays short fires
    interval: 1m
    input_series:
      - {series: 'warmroute_adapter_replicas_wanted{job="bad",adapter="sql"}', values: 2x12}
      - {series: 'warmroute_adapter_replicas_actual{job="bad",adapter="sql"}', values: 1x12}
    alert_rule_test:
      - {eval_time: 9m, alertname: WarmrouteLostAdapter}
      - eval_time: 11m
        alertname: WarmrouteLostAdapter
        exp_alerts:
          - exp_labels: {job: bad, adapter: sql, severity: warning}
            exp_annotations:
              summary: The adapter sql is 1 short of its replicas
              runbook: docs/monitoring.md#lost-adapter
