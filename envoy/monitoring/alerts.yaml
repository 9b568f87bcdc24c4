# Prometheus rules for tokenclock. Add this file to `rule_files`, or put `groups` into the `spec`
# of a PrometheusRule. Replace `docs/runbook.md` below with the address where you keep the runbook.
#
# A healthy first token takes 200 ms on one model and 90 s on another, so the alerts on latency,
# prompt size and caching compare each series with its own past: the median of the day that ended an
# hour ago. They are silent for the first hour.
#
# A share or a percentile of a handful of calls says nothing. So each needs 20 calls in a window of
# 5 minutes, and 50 in a longer one.
groups:
  - name: tokenclock.records
    rules:
      # `>= 0` drops the NaN of an idle window, which would otherwise enter the day's median.
      - record: backend_rule:tokenclock_first_token_ms:p95_5m
        expr: histogram_quantile(0.95, sum by (backend, rule, le) (rate(gen_ai_server_time_to_first_token_ms_bucket[5m]))) >= 0
      - record: rule:tokenclock_input_tokens:p95_30m
        expr: histogram_quantile(0.95, sum by (rule, le) (rate(gen_ai_client_token_usage_bucket{token_type="input"}[30m]))) >= 0
      # A backend that has had no cache hit since Envoy started has no `cached` series.
      - record: backend:tokenclock_cache_hits:ratio_30m
        expr: |
          (
            sum by (backend) (rate(tokenclock_completed_tokens_total{token_type="cached"}[30m]))
            or 0 * sum by (backend) (rate(tokenclock_completed_tokens_total{token_type="input"}[30m]))
          )
          / (sum by (backend) (rate(tokenclock_completed_tokens_total{token_type="input"}[30m])) > 0)
      # The loser of a hedge has neither met nor missed a deadline, so it is left out of both sides.
      - record: rule:tokenclock_timeouts:ratio_5m
        expr: |
          sum by (rule) (rate(tokenclock_attempts_total{mode="enforce", reason=~".+_timeout|slow_stream"}[5m]))
          / (sum by (rule) (rate(tokenclock_attempts_total{mode="enforce", reason!="superseded"}[5m])) > 0)
      - record: rule:tokenclock_timeouts:ratio_1h
        expr: |
          sum by (rule) (rate(tokenclock_attempts_total{mode="enforce", reason=~".+_timeout|slow_stream"}[1h]))
          / (sum by (rule) (rate(tokenclock_attempts_total{mode="enforce", reason!="superseded"}[1h])) > 0)
      # The service level. Clients that left, or whose own requests were at fault, are on neither side.
      - record: rule:tokenclock_calls_failed:ratio_5m
        expr: |
          sum by (rule) (rate(tokenclock_calls_total{result=~"failed|cut|refused"}[5m]))
          / (sum by (rule) (rate(tokenclock_calls_total{result!~"rejected|client_gone"}[5m])) > 0)
      - record: rule:tokenclock_calls_failed:ratio_1h
        expr: |
          sum by (rule) (rate(tokenclock_calls_total{result=~"failed|cut|refused"}[1h]))
          / (sum by (rule) (rate(tokenclock_calls_total{result!~"rejected|client_gone"}[1h])) > 0)
      # Each proxy counts for itself, and one that has had no call yet knows of none. So this is the
      # most that any proxy has. A replica whose traffic is returning serves.
      - record: backend:tokenclock_replicas:serving
        expr: max by (backend) (sum without (state) (tokenclock_replicas{state=~"healthy|returning"}))
      - record: backend:tokenclock_replicas:known
        expr: max by (backend) (sum without (state) (tokenclock_replicas))

  - name: tokenclock.alerts
    rules:
      # For an objective of 99% of calls answered whole, 14.4% spends 2% of a 30-day budget in an hour.
      # The short window ends the alert soon after the fault does.
      - alert: TokenclockCallsFailing
        expr: |
          rule:tokenclock_calls_failed:ratio_1h > 0.144 and rule:tokenclock_calls_failed:ratio_5m > 0.144
          and sum by (rule) (increase(tokenclock_calls_total{result!~"rejected|client_gone"}[1h])) >= 50
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: '{{ $value | humanizePercentage }} of calls under rule {{ $labels.rule }} got no whole answer in the last hour'
          runbook_url: docs/runbook.md#calls-failing

      - alert: TokenclockFallbackShare
        expr: |
          sum by (rule) (increase(tokenclock_calls_total{tier="fallback"}[15m]))
          / (sum by (rule) (increase(tokenclock_calls_total{tier!="none"}[15m])) >= 50)
          > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | humanizePercentage }} of calls under rule {{ $labels.rule }} go to a fallback'
          runbook_url: docs/runbook.md#fallback-share

      # A pod that has crashed leaves its Service, so the pool is measured against its size in the last
      # two hours. The upper quartile forgets the extra pods of a rollout.
      - alert: TokenclockReplicasLost
        expr: |
          backend:tokenclock_replicas:serving
          / (quantile_over_time(0.75, backend:tokenclock_replicas:known[2h]) > 1)
          < 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Only {{ $value | humanizePercentage }} of the usual replicas of {{ $labels.backend }} are serving'
          runbook_url: docs/runbook.md#replicas-lost

      - alert: TokenclockFirstTokenTail
        expr: |
          backend_rule:tokenclock_first_token_ms:p95_5m > 1000
          and backend_rule:tokenclock_first_token_ms:p95_5m
            > 2 * quantile_over_time(0.5, backend_rule:tokenclock_first_token_ms:p95_5m[1d] offset 1h)
          and sum by (backend, rule) (increase(gen_ai_server_time_to_first_token_ms_bucket{le="+Inf"}[5m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'p95 first token on {{ $labels.backend }} (rule {{ $labels.rule }}) is {{ printf "%.0f" $value }} ms, over twice the usual'
          runbook_url: docs/runbook.md#first-token-tail

      - alert: TokenclockQueueWait
        expr: |
          histogram_quantile(0.95, sum by (rule, le) (rate(tokenclock_queue_wait_ms_bucket[5m]))) > 1000
          and sum by (rule) (increase(tokenclock_queue_wait_ms_bucket{le="+Inf"}[5m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'p95 wait for a slot under rule {{ $labels.rule }} is {{ printf "%.0f" $value }} ms'
          runbook_url: docs/runbook.md#queue-wait

      # The same burn, for an objective of 99% of attempts within their deadlines.
      - alert: TokenclockTimeoutBurn
        expr: |
          rule:tokenclock_timeouts:ratio_1h > 0.144 and rule:tokenclock_timeouts:ratio_5m > 0.144
          and sum by (rule) (increase(tokenclock_attempts_total{mode="enforce", reason!="superseded"}[1h])) >= 50
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: '{{ $value | humanizePercentage }} of attempts under rule {{ $labels.rule }} missed a deadline in the last hour'
          runbook_url: docs/runbook.md#timeout-burn

      # Polls of a loading model are left out: `model_load` bounds them.
      - alert: TokenclockRetryRate
        expr: |
          sum by (rule) (rate(tokenclock_retries_total{verdict=~"failover|sibling|same_backend"}[5m]))
          / sum by (rule) (rate(tokenclock_attempts_total{reason!="superseded"}[5m]))
          > 0.1
          and sum by (rule) (increase(tokenclock_attempts_total{reason!="superseded"}[5m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | humanizePercentage }} of attempts under rule {{ $labels.rule }} are retried'
          runbook_url: docs/runbook.md#retry-rate

      # Clients see only a pause, so without this nobody learns that a replica keeps dying.
      - alert: TokenclockBrokenAnswers
        expr: |
          sum by (backend) (rate(tokenclock_retries_total{verdict="continued"}[5m]))
          / sum by (backend) (rate(tokenclock_attempts_total{reason!="superseded"}[5m]))
          > 0.02
          and sum by (backend) (increase(tokenclock_attempts_total{reason!="superseded"}[5m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $value | humanizePercentage }} of attempts on {{ $labels.backend }} break in mid-answer and are continued'
          runbook_url: docs/runbook.md#broken-answers

      # Each proxy judges alone, and a backend may flap, so this is the share of proxies and of time.
      - alert: TokenclockBackendLoaded
        expr: avg by (backend, rule) (avg_over_time(tokenclock_backend_loaded[5m])) >= 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Backend {{ $labels.backend }} (rule {{ $labels.rule }}) has been loaded for over 10 minutes'
          runbook_url: docs/runbook.md#backend-loaded

      # A key does not mend by itself, and nobody misses a fallback until it is needed.
      - alert: TokenclockKeyRejected
        expr: max by (backend) (tokenclock_backend_key_rejected) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'Backend {{ $labels.backend }} is out: it answered 401 or 402 to the API key that the proxy supplies'
          runbook_url: docs/runbook.md#key-rejected

      - alert: TokenclockInputGrowth
        expr: |
          rule:tokenclock_input_tokens:p95_30m > 1000
          and rule:tokenclock_input_tokens:p95_30m
            > 1.5 * quantile_over_time(0.5, rule:tokenclock_input_tokens:p95_30m[1d] offset 1h)
          and sum by (rule) (increase(gen_ai_client_token_usage_bucket{token_type="input", le="+Inf"}[30m])) >= 50
        for: 30m
        labels: { severity: info }
        annotations:
          summary: 'p95 input under rule {{ $labels.rule }} is {{ printf "%.0f" $value }} tokens, over 1.5 times the usual'
          runbook_url: docs/runbook.md#input-growth

      - alert: TokenclockCacheHitsFalling
        expr: |
          backend:tokenclock_cache_hits:ratio_30m
            < 0.5 * (quantile_over_time(0.5, backend:tokenclock_cache_hits:ratio_30m[1d] offset 1h) > 0.1)
          and sum by (backend) (increase(tokenclock_completed_requests_total[30m])) >= 50
        for: 30m
        labels: { severity: info }
        annotations:
          summary: 'Only {{ $value | humanizePercentage }} of input tokens on {{ $labels.backend }} are cached, under half the usual'
          runbook_url: docs/runbook.md#cache-hits-falling
