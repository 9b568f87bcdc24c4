# `make test-alerts`. Each test gives one series that should raise its alert, beside others that
# come close and should not, and states every alert that fires. One sample a minute.
rule_files: [alerts.yaml]
evaluation_interval: 1m
group_eval_order: [tokenclock.records, tokenclock.alerts]

tests:
  - name: calls failing
    interval: 1m
    input_series:
      # A quarter of the calls fail for 70 minutes, then none.
      - { series: 'tokenclock_calls_total{backend="a",rule="burning",mode="enforce",result="ok",tier="preferred"}', values: 0+75x80 }
      - { series: 'tokenclock_calls_total{backend="b",rule="burning",mode="enforce",result="failed",tier="fallback"}', values: 0+10x70 700x10 }
      - { series: 'tokenclock_calls_total{backend="a",rule="burning",mode="enforce",result="cut",tier="preferred"}', values: 0+10x70 700x10 }
      - { series: 'tokenclock_calls_total{backend="none",rule="burning",mode="enforce",result="refused",tier="none"}', values: 0+5x70 350x10 }
      - { series: 'tokenclock_calls_total{backend="a",rule="burning",mode="enforce",result="client_gone",tier="preferred"}', values: 0+100x80 }
      # Half of the requests are malformed, and a fallback saves many of the others.
      - { series: 'tokenclock_calls_total{backend="a",rule="calm",mode="enforce",result="rejected",tier="preferred"}', values: 0+100x80 }
      - { series: 'tokenclock_calls_total{backend="b",rule="calm",mode="enforce",result="ok",tier="fallback"}', values: 0+100x80 }
      # A handful: one call in two minutes, and all fail.
      - { series: 'tokenclock_calls_total{backend="a",rule="quiet",mode="enforce",result="failed",tier="preferred"}', values: 0+0.5x80 }
    alert_rule_test:
      - eval_time: 70m
        alertname: TokenclockCallsFailing
        exp_alerts:
          - exp_labels: { rule: burning, severity: critical }
            exp_annotations:
              summary: 25% of calls under rule burning got no whole answer in the last hour
              runbook_url: docs/runbook.md#calls-failing
      - { eval_time: 77m, alertname: TokenclockCallsFailing, exp_alerts: [] }

  - name: fallback share
    interval: 1m
    input_series:
      - { series: 'tokenclock_calls_total{backend="a",rule="paying",mode="enforce",result="ok",tier="preferred"}', values: 0+60x40 }
      - { series: 'tokenclock_calls_total{backend="b",rule="paying",mode="enforce",result="ok",tier="fallback"}', values: 0+40x40 }
      - { series: 'tokenclock_calls_total{backend="none",rule="paying",mode="enforce",result="refused",tier="none"}', values: 0+40x40 }
      # A tenth; all for two minutes; and all of a handful.
      - { series: 'tokenclock_calls_total{backend="a",rule="calm",mode="enforce",result="ok",tier="preferred"}', values: 0+90x40 }
      - { series: 'tokenclock_calls_total{backend="b",rule="calm",mode="enforce",result="ok",tier="fallback"}', values: 0+10x40 }
      - { series: 'tokenclock_calls_total{backend="a",rule="blip",mode="enforce",result="ok",tier="preferred"}', values: 0+100x25 2500 2500+100x13 }
      - { series: 'tokenclock_calls_total{backend="b",rule="blip",mode="enforce",result="ok",tier="fallback"}', values: 0x25 100 200x13 }
      - { series: 'tokenclock_calls_total{backend="b",rule="quiet",mode="enforce",result="ok",tier="fallback"}', values: 0+1x40 }
    alert_rule_test:
      - { eval_time: 10m, alertname: TokenclockFallbackShare, exp_alerts: [] }
      - eval_time: 40m
        alertname: TokenclockFallbackShare
        exp_alerts:
          - exp_labels: { rule: paying, severity: warning }
            exp_annotations:
              summary: 40% of calls under rule paying go to a fallback
              runbook_url: docs/runbook.md#fallback-share

  - name: replicas lost
    interval: 1m
    input_series:
      # One of four fails, and two of four leave their Service.
      - { series: 'tokenclock_replicas{backend="failing",state="healthy",instance="1"}', values: 4x59 3x20 }
      - { series: 'tokenclock_replicas{backend="failing",state="loaded",instance="1"}', values: 0x59 1x20 }
      - { series: 'tokenclock_replicas{backend="shrunk",state="healthy",instance="1"}', values: 4x59 2x20 }
      # A rollout that doubles the pool for ten minutes, and loads each model for five.
      - { series: 'tokenclock_replicas{backend="rolled",state="healthy",instance="1"}', values: 4x49 8x9 2x4 4x15 }
      - { series: 'tokenclock_replicas{backend="rolled",state="loading",instance="1"}', values: 0x59 2x4 0x15 }
      # One of forty fails. A new proxy has met only one replica. A single server is no pool.
      - { series: 'tokenclock_replicas{backend="large",state="healthy",instance="1"}', values: 40x59 39x20 }
      - { series: 'tokenclock_replicas{backend="large",state="loaded",instance="1"}', values: 0x59 1x20 }
      - { series: 'tokenclock_replicas{backend="large",state="healthy",instance="2"}', values: _x59 1x20 }
      - { series: 'tokenclock_replicas{backend="single",state="healthy",instance="1"}', values: 1x59 0x20 }
      - { series: 'tokenclock_replicas{backend="single",state="loaded",instance="1"}', values: 0x59 1x20 }
    alert_rule_test:
      - { eval_time: 65m, alertname: TokenclockReplicasLost, exp_alerts: [] }
      - eval_time: 75m
        alertname: TokenclockReplicasLost
        exp_alerts:
          - exp_labels: { backend: failing, severity: warning }
            exp_annotations:
              summary: Only 75% of the usual replicas of failing are serving
              runbook_url: docs/runbook.md#replicas-lost
          - exp_labels: { backend: shrunk, severity: warning }
            exp_annotations:
              summary: Only 50% of the usual replicas of shrunk are serving
              runbook_url: docs/runbook.md#replicas-lost

  - name: first-token tail
    interval: 1m
    input_series:
      # Under 500 ms for two hours, then between 2.5 and 5 s.
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="slowed",rule="default",le="500"}', values: 0+60x120 7200x30 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="slowed",rule="default",le="2500"}', values: 0+60x120 7200x30 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="slowed",rule="default",le="5000"}', values: 0+60x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="slowed",rule="default",le="+Inf"}', values: 0+60x151 }
      # A reasoning model that always takes about a minute.
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="thinks",rule="r",le="30000"}', values: 0x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="thinks",rule="r",le="60000"}', values: 0+60x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="thinks",rule="r",le="+Inf"}', values: 0+60x151 }
      # Five times slower, and still fast.
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="fast",rule="default",le="50"}', values: 0+60x120 7200x30 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="fast",rule="default",le="250"}', values: 0+60x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="fast",rule="default",le="+Inf"}', values: 0+60x151 }
      # Idle for most of its past, which must not count as a fast past.
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="woke",rule="default",le="2500"}', values: 0x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="woke",rule="default",le="5000"}', values: 0x69 60+60x81 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="woke",rule="default",le="+Inf"}', values: 0x69 60+60x81 }
      # A handful.
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="quiet",rule="default",le="500"}', values: 0+1x120 120x30 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="quiet",rule="default",le="5000"}', values: 0+1x151 }
      - { series: 'gen_ai_server_time_to_first_token_ms_bucket{backend="quiet",rule="default",le="+Inf"}', values: 0+1x151 }
    alert_rule_test:
      - { eval_time: 125m, alertname: TokenclockFirstTokenTail, exp_alerts: [] }
      - eval_time: 150m
        alertname: TokenclockFirstTokenTail
        exp_alerts:
          - exp_labels: { backend: slowed, rule: default, severity: warning }
            exp_annotations:
              summary: p95 first token on slowed (rule default) is 4875 ms, over twice the usual
              runbook_url: docs/runbook.md#first-token-tail

  - name: queue wait
    interval: 1m
    input_series:
      # Half of the requests wait over a second.
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="crowded",le="1000"}', values: 0+50x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="crowded",le="2500"}', values: 0+100x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="crowded",le="+Inf"}', values: 0+100x20 }
      # Two in a hundred do.
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="calm",le="1000"}', values: 0+98x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="calm",le="2500"}', values: 0+100x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="calm",le="+Inf"}', values: 0+100x20 }
      # A handful.
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="quiet",le="1000"}', values: 0x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="quiet",le="2500"}', values: 0+1x20 }
      - { series: 'tokenclock_queue_wait_ms_bucket{backend="a",rule="quiet",le="+Inf"}', values: 0+1x20 }
    alert_rule_test:
      - { eval_time: 8m, alertname: TokenclockQueueWait, exp_alerts: [] }
      - eval_time: 20m
        alertname: TokenclockQueueWait
        exp_alerts:
          - exp_labels: { rule: crowded, severity: warning }
            exp_annotations:
              summary: p95 wait for a slot under rule crowded is 2350 ms
              runbook_url: docs/runbook.md#queue-wait

  - name: key rejected
    interval: 1m
    input_series:
      # Only one of two proxies has called it since the key expired. The key is renewed 10 minutes later.
      - { series: 'tokenclock_backend_key_rejected{backend="hosted",instance="1"}', values: 0x4 1x9 0x5 }
      - { series: 'tokenclock_backend_key_rejected{backend="hosted",instance="2"}', values: 0x20 }
      # One stray 401, and the next probe succeeds.
      - { series: 'tokenclock_backend_key_rejected{backend="blip",instance="1"}', values: 0x6 1 0x12 }
    alert_rule_test:
      - { eval_time: 5m, alertname: TokenclockKeyRejected, exp_alerts: [] }
      - eval_time: 7m
        alertname: TokenclockKeyRejected
        exp_alerts:
          - exp_labels: { backend: hosted, severity: critical }
            exp_annotations:
              summary: 'Backend hosted is out: it answered 401 or 402 to the API key that the proxy supplies'
              runbook_url: docs/runbook.md#key-rejected
      - { eval_time: 16m, alertname: TokenclockKeyRejected, exp_alerts: [] }

  - name: timeout burn
    interval: 1m
    input_series:
      # A quarter of the attempts time out for 70 minutes, then none.
      - { series: 'tokenclock_attempts_total{backend="a",rule="burning",mode="enforce",reason="ok"}', values: 0+75x80 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="burning",mode="enforce",reason="stall_timeout"}', values: 0+20x70 1400x10 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="burning",mode="enforce",reason="slow_stream"}', values: 0+3x70 210x10 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="burning",mode="enforce",reason="response_timeout"}', values: 0+2x70 140x10 }
      # The losers of hedges change nothing.
      - { series: 'tokenclock_attempts_total{backend="a",rule="burning",mode="enforce",reason="superseded"}', values: 0+100x80 }
      # Half of them do, for five minutes.
      - { series: 'tokenclock_attempts_total{backend="a",rule="blip",mode="enforce",reason="ok"}', values: 0+100x80 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="blip",mode="enforce",reason="first_token_timeout"}', values: 0x65 100+100x4 500x10 }
      # Timeouts that were only observed, and clients that left, spend no budget.
      - { series: 'tokenclock_attempts_total{backend="a",rule="trial",mode="observe",reason="stall_timeout"}', values: 0+100x80 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="trial",mode="enforce",reason="client_gone"}', values: 0+100x80 }
      # A handful.
      - { series: 'tokenclock_attempts_total{backend="a",rule="quiet",mode="enforce",reason="stall_timeout"}', values: 0+0.5x80 }
    alert_rule_test:
      - eval_time: 70m
        alertname: TokenclockTimeoutBurn
        exp_alerts:
          - exp_labels: { rule: burning, severity: critical }
            exp_annotations:
              summary: 25% of attempts under rule burning missed a deadline in the last hour
              runbook_url: docs/runbook.md#timeout-burn
      - { eval_time: 77m, alertname: TokenclockTimeoutBurn, exp_alerts: [] }

  - name: retry rate
    interval: 1m
    input_series:
      - { series: 'tokenclock_attempts_total{backend="a",rule="retrying",mode="enforce",reason="ok"}', values: 0+100x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="retrying",verdict="failover"}', values: 0+10x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="retrying",verdict="sibling"}', values: 0+5x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="retrying",verdict="same_backend"}', values: 0+5x20 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="retrying",mode="enforce",reason="superseded"}', values: 0+100x20 }
      # A few retries, many refused ones, polls of a loading model, and failures that a hedge made up for.
      - { series: 'tokenclock_retries_total{backend="a",rule="calm",verdict="hedged"}', values: 0+30x20 }
      - { series: 'tokenclock_attempts_total{backend="a",rule="calm",mode="enforce",reason="ok"}', values: 0+100x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="calm",verdict="failover"}', values: 0+5x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="calm",verdict="not_retriable"}', values: 0+30x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="calm",verdict="await_model"}', values: 0+30x20 }
      # A handful.
      - { series: 'tokenclock_attempts_total{backend="a",rule="quiet",mode="enforce",reason="upstream_error"}', values: 0+1x20 }
      - { series: 'tokenclock_retries_total{backend="a",rule="quiet",verdict="failover"}', values: 0+1x20 }
    alert_rule_test:
      - { eval_time: 8m, alertname: TokenclockRetryRate, exp_alerts: [] }
      - eval_time: 20m
        alertname: TokenclockRetryRate
        exp_alerts:
          - exp_labels: { rule: retrying, severity: warning }
            exp_annotations:
              summary: 20% of attempts under rule retrying are retried
              runbook_url: docs/runbook.md#retry-rate

  - name: broken answers
    interval: 1m
    input_series:
      - { series: 'tokenclock_attempts_total{backend="dying",rule="default",mode="enforce",reason="ok"}', values: 0+95x20 }
      - { series: 'tokenclock_attempts_total{backend="dying",rule="default",mode="enforce",reason="upstream_error"}', values: 0+5x20 }
      - { series: 'tokenclock_attempts_total{backend="dying",rule="default",mode="enforce",reason="superseded"}', values: 0+10x20 }
      - { series: 'tokenclock_retries_total{backend="dying",rule="default",verdict="continued"}', values: 0+5x20 }
      # One in a hundred breaks, and a few are retried.
      - { series: 'tokenclock_attempts_total{backend="calm",rule="default",mode="enforce",reason="ok"}', values: 0+100x20 }
      - { series: 'tokenclock_retries_total{backend="calm",rule="default",verdict="continued"}', values: 0+1x20 }
      - { series: 'tokenclock_retries_total{backend="calm",rule="default",verdict="failover"}', values: 0+5x20 }
      # A handful.
      - { series: 'tokenclock_attempts_total{backend="quiet",rule="default",mode="enforce",reason="upstream_error"}', values: 0+1x20 }
      - { series: 'tokenclock_retries_total{backend="quiet",rule="default",verdict="continued"}', values: 0+1x20 }
    alert_rule_test:
      - { eval_time: 8m, alertname: TokenclockBrokenAnswers, exp_alerts: [] }
      - eval_time: 20m
        alertname: TokenclockBrokenAnswers
        exp_alerts:
          - exp_labels: { backend: dying, severity: warning }
            exp_annotations:
              summary: 5% of attempts on dying break in mid-answer and are continued
              runbook_url: docs/runbook.md#broken-answers

  - name: backend loaded
    interval: 1m
    input_series:
      # Loaded throughout, but for one minute in which its traffic began to return.
      - { series: 'tokenclock_backend_loaded{backend="busy",rule="default",instance="1"}', values: 1x14 0 1x5 }
      # Loaded for three minutes.
      - { series: 'tokenclock_backend_loaded{backend="brief",rule="default",instance="1"}', values: 0x15 1 1 1 0 0 }
      # Loaded in the eyes of one proxy in three.
      - { series: 'tokenclock_backend_loaded{backend="disputed",rule="default",instance="1"}', values: 1x20 }
      - { series: 'tokenclock_backend_loaded{backend="disputed",rule="default",instance="2"}', values: 0x20 }
      - { series: 'tokenclock_backend_loaded{backend="disputed",rule="default",instance="3"}', values: 0x20 }
    alert_rule_test:
      - { eval_time: 8m, alertname: TokenclockBackendLoaded, exp_alerts: [] }
      - eval_time: 20m
        alertname: TokenclockBackendLoaded
        exp_alerts:
          - exp_labels: { backend: busy, rule: default, severity: warning }
            exp_annotations:
              summary: Backend busy (rule default) has been loaded for over 10 minutes
              runbook_url: docs/runbook.md#backend-loaded

  - name: input growth
    interval: 1m
    input_series:
      # Up to 2,500 tokens for two hours, then between 5,000 and 10,000.
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="grown",token_type="input",le="2500"}', values: 0+60x120 7200x60 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="grown",token_type="input",le="5000"}', values: 0+60x120 7200x60 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="grown",token_type="input",le="10000"}', values: 0+60x181 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="grown",token_type="input",le="+Inf"}', values: 0+60x181 }
      # Long prompts all along, and answers that grow.
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="long",token_type="input",le="30000"}', values: 0+60x181 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="long",token_type="input",le="+Inf"}', values: 0+60x181 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="long",token_type="output",le="30000"}', values: 0+60x120 7200x60 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="long",token_type="output",le="300000"}', values: 0+60x181 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="long",token_type="output",le="+Inf"}', values: 0+60x181 }
      # A handful.
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="quiet",token_type="input",le="2500"}', values: 0+1x120 120x60 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="quiet",token_type="input",le="10000"}', values: 0+1x181 }
      - { series: 'gen_ai_client_token_usage_bucket{backend="a",rule="quiet",token_type="input",le="+Inf"}', values: 0+1x181 }
    alert_rule_test:
      - { eval_time: 140m, alertname: TokenclockInputGrowth, exp_alerts: [] }
      - eval_time: 180m
        alertname: TokenclockInputGrowth
        exp_alerts:
          - exp_labels: { rule: grown, severity: info }
            exp_annotations:
              summary: p95 input under rule grown is 9750 tokens, over 1.5 times the usual
              runbook_url: docs/runbook.md#input-growth

  - name: cache hits falling
    interval: 1m
    input_series:
      # From 80% to 10%.
      - { series: 'tokenclock_completed_tokens_total{backend="fell",rule="default",token_type="input"}', values: 0+1000x190 }
      - { series: 'tokenclock_completed_tokens_total{backend="fell",rule="default",token_type="cached"}', values: 0+800x120 96100+100x69 }
      # From 80% to none after a restart of Envoy, which leaves no series.
      - { series: 'tokenclock_completed_tokens_total{backend="gone",rule="default",token_type="input"}', values: 0+1000x120 0+1000x69 }
      - { series: 'tokenclock_completed_tokens_total{backend="gone",rule="default",token_type="cached"}', values: 0+800x120 stale }
      # From 80% to 60%; from 4% to none; and from 80% to no traffic.
      - { series: 'tokenclock_completed_tokens_total{backend="dipped",rule="default",token_type="input"}', values: 0+1000x190 }
      - { series: 'tokenclock_completed_tokens_total{backend="dipped",rule="default",token_type="cached"}', values: 0+800x120 96600+600x69 }
      - { series: 'tokenclock_completed_tokens_total{backend="rare",rule="default",token_type="input"}', values: 0+1000x190 }
      - { series: 'tokenclock_completed_tokens_total{backend="rare",rule="default",token_type="cached"}', values: 0+40x120 4800x69 }
      - { series: 'tokenclock_completed_tokens_total{backend="idle",rule="default",token_type="input"}', values: 0+1000x120 120000x69 }
      - { series: 'tokenclock_completed_tokens_total{backend="idle",rule="default",token_type="cached"}', values: 0+800x120 96000x69 }
      # From 80% to none, in a handful of calls. The others have ten a minute.
      - { series: 'tokenclock_completed_tokens_total{backend="quiet",rule="default",token_type="input"}', values: 0+1000x190 }
      - { series: 'tokenclock_completed_tokens_total{backend="quiet",rule="default",token_type="cached"}', values: 0+800x120 96000x69 }
      - { series: 'tokenclock_completed_requests_total{backend="quiet",rule="default"}', values: 0+1x190 }
      - { series: 'tokenclock_completed_requests_total{backend="fell",rule="default"}', values: 0+10x190 }
      - { series: 'tokenclock_completed_requests_total{backend="gone",rule="default"}', values: 0+10x190 }
      - { series: 'tokenclock_completed_requests_total{backend="dipped",rule="default"}', values: 0+10x190 }
      - { series: 'tokenclock_completed_requests_total{backend="rare",rule="default"}', values: 0+10x190 }
      - { series: 'tokenclock_completed_requests_total{backend="idle",rule="default"}', values: 0+10x120 1200x69 }
    alert_rule_test:
      - { eval_time: 140m, alertname: TokenclockCacheHitsFalling, exp_alerts: [] }
      - eval_time: 190m
        alertname: TokenclockCacheHitsFalling
        exp_alerts:
          - exp_labels: { backend: fell, severity: info }
            exp_annotations:
              summary: Only 10% of input tokens on fell are cached, under half the usual
              runbook_url: docs/runbook.md#cache-hits-falling
          - exp_labels: { backend: gone, severity: info }
            exp_annotations:
              summary: Only 0% of input tokens on gone are cached, under half the usual
              runbook_url: docs/runbook.md#cache-hits-falling
