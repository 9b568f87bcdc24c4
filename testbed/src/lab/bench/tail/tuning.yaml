# Every setting that was tried: six for each system, each run once on seed 101.
#
#     make bench-tail ARGS="--contenders testbed/src/lab/bench/tail/tuning.yaml --seeds 101 --calm-seeds"
#
# contenders.yaml has the one of each system with the fewest failed or late answers, and of
# equals the one with the lower first token at p99.

- name: tokenclock 1
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: &continues { continuation: continue_final_message }
        b: *continues
      routing: &routing { prefer: [a], fallback: [b] }
      deadlines: { first_token: 5s, stall: 3s }
      retry: { max_attempts: 3 }
      hedge: { after: auto }

- name: tokenclock 2
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: &slots { continuation: continue_final_message, max_concurrent_per_replica: 12 }
        b: *continues
      routing: *routing
      deadlines: { first_token: 5s, first_token_per_1k_input: 250ms, stall: 3s }
      retry: { max_attempts: 3 }
      hedge: { after: auto }

- name: tokenclock 3
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: *slots
        b: *continues
      routing: *routing
      deadlines: &deadlines { first_token: 5s, first_token_per_1k_input: 250ms, stall: 2s }
      retry: { max_attempts: 6 }
      hedge: { after: auto }

- name: tokenclock 4
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: *continues
        b: *continues
      routing: *routing
      deadlines: *deadlines
      retry: { max_attempts: 6 }
      hedge: { after: auto }

- name: tokenclock 5
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: *slots
        b: { continuation: continue_final_message, first_token: 8s }
      routing: &probing { prefer: [a], fallback: [b], probe_interval: 1s }
      deadlines: &long_queue { queue: 30s, first_token: 5s, first_token_per_1k_input: 250ms, stall: 2s }
      retry: { max_attempts: 6 }
      hedge: { after: auto }

- name: tokenclock 6
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: *slots
        b: { continuation: continue_final_message, first_token: 8s, max_concurrent: 10 }
      routing: *probing
      deadlines: *long_queue
      retry: { max_attempts: 6 }
      hedge: { after: auto }

- name: Envoy, least request 1
  proxy:
    kind: envoy
    route: &retries
      retry_policy: &retry
        retry_on: 5xx,reset,connect-failure,refused-stream,retriable-status-codes
        retriable_status_codes: [429]
        num_retries: 4
        retry_back_off: { base_interval: 0.01s }
        host_selection_retry_max_attempts: 5
        retry_host_predicate:
          - name: envoy.retry_host_predicates.previous_hosts
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: &all_hosts { choice_count: 16 }
      common_lb_config: &no_panic { healthy_panic_threshold: { value: 0 } }
      health_checks: &checks
        - { http_health_check: { path: /health }, interval: 0.25s, no_traffic_interval: 0.25s, timeout: 1s, unhealthy_threshold: 1, healthy_threshold: 1 }

- name: Envoy, least request 2
  proxy:
    kind: envoy
    route: *retries
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: *all_hosts
      common_lb_config: *no_panic
      health_checks: *checks
      # With a replica out, a quarter of the calls go to the fallback.
      load_assignment: &spills { cluster_name: a, policy: { overprovisioning_factor: 100 } }

- name: Envoy, least request 3
  proxy:
    kind: envoy
    route: { idle_timeout: 5s, retry_policy: *retry }
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: *all_hosts
      common_lb_config: *no_panic
      health_checks: *checks
      load_assignment: *spills
      outlier_detection: &outliers { consecutive_5xx: 1, interval: 0.25s, base_ejection_time: 4s, max_ejection_time: 4s, max_ejection_percent: 50 }

- name: Envoy, least request 4
  proxy:
    kind: envoy
    route: { idle_timeout: 2.5s, retry_policy: *retry }
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: *all_hosts
      common_lb_config: *no_panic
      health_checks: *checks
      load_assignment: *spills
      outlier_detection: *outliers

- name: Envoy, least request 5
  proxy:
    kind: envoy
    no_preference: true
    route: *retries
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: *all_hosts
      common_lb_config: *no_panic
      health_checks: *checks

- name: Envoy, least request 6
  proxy:
    kind: envoy
    no_preference: true
    route: { idle_timeout: 5s, retry_policy: *retry }
    cluster:
      lb_policy: LEAST_REQUEST
      least_request_lb_config: *all_hosts
      common_lb_config: *no_panic
      health_checks: *checks
      outlier_detection: *outliers

- name: Envoy, hashing 1
  proxy:
    kind: envoy
    route: &hashed
      hash_policy: &session [{ header: { header_name: x-session-id } }]
      retry_policy: *retry
    cluster:
      lb_policy: MAGLEV
      common_lb_config: { healthy_panic_threshold: { value: 0 }, consistent_hashing_lb_config: { hash_balance_factor: 125 } }
      health_checks: *checks

- name: Envoy, hashing 2
  proxy:
    kind: envoy
    route: *hashed
    cluster:
      lb_policy: MAGLEV
      common_lb_config: &tight { healthy_panic_threshold: { value: 0 }, consistent_hashing_lb_config: { hash_balance_factor: 110 } }
      health_checks: *checks
      load_assignment: *spills

- name: Envoy, hashing 3
  proxy:
    kind: envoy
    route: { idle_timeout: 5s, hash_policy: *session, retry_policy: *retry }
    cluster:
      lb_policy: RING_HASH
      common_lb_config: *tight
      health_checks: *checks
      load_assignment: *spills
      outlier_detection: *outliers

- name: Envoy, hashing 4
  proxy:
    kind: envoy
    route: { idle_timeout: 2.5s, hash_policy: *session, retry_policy: *retry }
    cluster:
      lb_policy: RING_HASH
      common_lb_config: *tight
      health_checks: *checks
      load_assignment: *spills
      outlier_detection: *outliers

- name: Envoy, hashing 5
  proxy:
    kind: envoy
    no_preference: true
    route: *hashed
    cluster:
      lb_policy: RING_HASH
      common_lb_config: *tight
      health_checks: *checks

- name: Envoy, hashing 6
  proxy:
    kind: envoy
    no_preference: true
    route: { idle_timeout: 5s, hash_policy: *session, retry_policy: *retry }
    cluster:
      lb_policy: RING_HASH
      common_lb_config: *tight
      health_checks: *checks
      outlier_detection: *outliers

- name: smg 1
  proxy:
    kind: smg
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --balance-abs-threshold 2 --balance-rel-threshold 1.1

- name: smg 2
  proxy:
    kind: smg
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1

- name: smg 3
  proxy:
    kind: smg
    no_preference: true
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1 --balance-abs-threshold 2 --balance-rel-threshold 1.1

- name: smg 4
  proxy:
    kind: smg
    no_preference: true
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1 --worker-wedge-secs 1

- name: smg 5
  proxy:
    kind: smg
    no_preference: true
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1 --balance-abs-threshold 1 --balance-rel-threshold 1.0
      --worker-wedge-secs 1 --worker-warmup-secs 0

- name: smg 6
  proxy:
    kind: smg
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1 --balance-abs-threshold 1 --balance-rel-threshold 1.0
      --worker-wedge-secs 1 --worker-warmup-secs 0

# It continues an answer only on a fallback, so `siblings` names the replicas as their own.
- name: LiteLLM 1
  proxy:
    kind: litellm
    preferred: &quick { stream_ttft_timeout: 2.5, stream_timeout: 3, max_retries: 0 }
    fallback: &patient { stream_timeout: 10, max_retries: 0, cooldown_time: 0 }
    router: &siblings_first
      routing_strategy: least-busy
      enable_mid_stream_fallback_continuation: true
      model_group_alias: { siblings: mock }
      fallbacks: [{ mock: [siblings, fallback] }, { siblings: [fallback, mock] }, { fallback: [siblings] }]
      num_retries: 1
      allowed_fails: 0
      cooldown_time: 3

- name: LiteLLM 2
  proxy:
    kind: litellm
    preferred: *quick
    fallback: *patient
    router:
      routing_strategy: least-busy
      enable_mid_stream_fallback_continuation: true
      model_group_alias: { siblings: mock }
      fallbacks: [{ mock: [fallback, siblings] }, { siblings: [fallback, mock] }, { fallback: [siblings] }]
      num_retries: 1
      allowed_fails: 0
      cooldown_time: 3

- name: LiteLLM 3
  proxy:
    kind: litellm
    preferred: { stream_ttft_timeout: 5, stream_timeout: 3, max_retries: 0, max_parallel_requests: 12 }
    fallback: *patient
    router: *siblings_first

- name: LiteLLM 4
  proxy:
    kind: litellm
    preferred: { stream_ttft_timeout: 5, stream_timeout: 4, max_retries: 0, cooldown_time: 1 }
    fallback: *patient
    router: *siblings_first

- name: LiteLLM 5
  proxy:
    kind: litellm
    preferred: &bounded { stream_ttft_timeout: 3, stream_timeout: 2, max_retries: 0, max_parallel_requests: 12 }
    fallback: *patient
    router:
      routing_strategy: least-busy
      enable_mid_stream_fallback_continuation: true
      model_group_alias: { siblings: mock }
      fallbacks: [{ mock: [siblings, fallback] }, { siblings: [fallback, mock] }, { fallback: [siblings] }]
      num_retries: 3
      allowed_fails: 0
      cooldown_time: 2

- name: LiteLLM 6
  proxy:
    kind: litellm
    preferred: *bounded
    fallback: *patient
    router:
      routing_strategy: least-busy
      optional_pre_call_checks: [session_affinity]
      session_affinity_repin_on_failover: true
      enable_mid_stream_fallback_continuation: true
      model_group_alias: { siblings: mock }
      fallbacks: [{ mock: [siblings, fallback] }, { siblings: [fallback, mock] }, { fallback: [siblings] }]
      num_retries: 3
      allowed_fails: 0
      cooldown_time: 2
