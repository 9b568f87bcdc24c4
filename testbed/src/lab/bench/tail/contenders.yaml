# The proxies that `tokenclock bench tail` compares. The first is held to the targets, against those
# marked `peer`. tuning.yaml has all the settings that were tried.

# The settings of the README, and of examples/relay.yaml.
- name: tokenclock
  ablate: true
  proxy:
    kind: tokenclock
    relay: true
    config:
      backends:
        a: { continuation: continue_final_message, max_concurrent_per_replica: 12 }
        b: { continuation: continue_final_message, first_token: 8s }
      routing: { prefer: [a], fallback: [b], probe_interval: 1s }
      deadlines: { queue: 30s, first_token: 5s, first_token_per_1k_input: 250ms, stall: 2s }
      retry: { max_attempts: 6 }
      hedge: { after: auto }

- name: Envoy, least request
  peer: true
  proxy:
    kind: envoy
    no_preference: true
    route:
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
      least_request_lb_config: { choice_count: 16 }
      common_lb_config: { healthy_panic_threshold: { value: 0 } }
      health_checks: &checks
        - { http_health_check: { path: /health }, interval: 0.25s, no_traffic_interval: 0.25s, timeout: 1s, unhealthy_threshold: 1, healthy_threshold: 1 }

- name: Envoy, hashing
  peer: true
  proxy:
    kind: envoy
    route:
      idle_timeout: 5s
      hash_policy: [{ header: { header_name: x-session-id } }]
      retry_policy: *retry
    cluster:
      lb_policy: RING_HASH
      common_lb_config: { healthy_panic_threshold: { value: 0 }, consistent_hashing_lb_config: { hash_balance_factor: 110 } }
      health_checks: *checks
      load_assignment: { cluster_name: a, policy: { overprovisioning_factor: 100 } }
      outlier_detection: { consecutive_5xx: 1, interval: 0.25s, base_ejection_time: 4s, max_ejection_time: 4s, max_ejection_percent: 50 }

- name: smg
  peer: true
  proxy:
    kind: smg
    no_preference: true
    flags: >-
      --health-check-interval-secs 1 --health-failure-threshold 1 --health-success-threshold 1 --disable-circuit-breaker
      --load-monitor-interval 1 --worker-overload-waiting-requests 1 --balance-abs-threshold 2 --balance-rel-threshold 1.1

# It continues an answer only on a fallback, so `siblings` names the replicas as their own.
- name: LiteLLM
  peer: true
  proxy:
    kind: litellm
    preferred: { stream_ttft_timeout: 5, stream_timeout: 3, max_retries: 0, max_parallel_requests: 12 }
    fallback: { stream_timeout: 10, max_retries: 0, cooldown_time: 0 }
    router:
      routing_strategy: least-busy
      enable_mid_stream_fallback_continuation: true
      model_group_alias: { siblings: mock }
      fallbacks: [{ mock: [siblings, fallback] }, { siblings: [fallback, mock] }, { fallback: [siblings] }]
      num_retries: 1
      allowed_fails: 0
      cooldown_time: 3

# Each system as it comes, told only of the replicas and the fallback.
- name: tokenclock, defaults
  proxy:
    kind: tokenclock
    config:
      routing: { prefer: [a], fallback: [b] }
      retry: { max_attempts: 3 } # As `generate` writes it.

# Without the route timeout of 15 s, which would cut healthy answers.
- name: Envoy, defaults
  proxy: { kind: envoy, route: {}, cluster: {} }

- name: LiteLLM, defaults
  proxy:
    kind: litellm
    preferred: {}
    fallback: {}
    router: { fallbacks: [{ mock: [fallback] }] }

- name: smg, defaults
  proxy: { kind: smg, flags: "" }
