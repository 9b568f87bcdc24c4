# The proxies that `tokenclock bench tail` compares. The first is held to the targets, against those
# marked `peer`. Each was tuned on seeds from 101 up, which the published runs do not use, and each
# tries a failed backend again within 8 s.

- name: tokenclock
  proxy:
    kind: tokenclock
    config:
      backends: { a: {}, b: { first_token: 5s } }
      routing: { prefer: [a], fallback: [b], max_observed_cv: 1.0, max_slowdown: 2.5 }
      deadlines: { first_token: 250ms, first_token_per_1k_input: 30ms, stall: 1s, total: 25s }
      retry: { max_attempts: 3, early_failover: true }

- name: Envoy
  peer: true
  proxy:
    kind: envoy
    route:
      timeout: 25s
      retry_policy:
        retry_on: 5xx,reset,connect-failure,refused-stream
        num_retries: 2
        # No per_try_timeout: once it has elapsed, it turns this one off.
        per_try_idle_timeout: 1s
        retry_back_off: { base_interval: 0.01s }
        retry_priority:
          name: envoy.retry_priorities.previous_priorities
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.retry.priority.previous_priorities.v3.PreviousPrioritiesConfig
            update_frequency: 1
    cluster:
      common_lb_config: { healthy_panic_threshold: { value: 0 } }
      outlier_detection:
        consecutive_5xx: 1
        interval: 0.5s
        base_ejection_time: 8s
        max_ejection_time: 8s
        max_ejection_percent: 50

- name: LiteLLM
  peer: true
  proxy:
    kind: litellm
    preferred: { stream_ttft_timeout: 0.4, stream_timeout: 1, max_retries: 0, cooldown_time: 5 }
    fallback: { stream_timeout: 10, max_retries: 0, cooldown_time: 0 }
    router:
      fallbacks: [{ mock: [fallback] }]
      num_retries: 0
      allowed_fails: 0
      cooldown_time: 5
      timeout: 25

# Not tuned: deadlines that suit most chat traffic, and the default load limits.
- name: everyday
  ablate: true
  proxy:
    kind: tokenclock
    config:
      routing: &routing { prefer: [a], fallback: [b] }
      deadlines: &deadlines { first_token: 5s, first_token_per_1k_input: 250ms, stall: 3s, total: 25s }
      retry: { max_attempts: 3 }

- name: everyday, early failover
  proxy:
    kind: tokenclock
    config:
      routing: *routing
      deadlines: *deadlines
      retry: { max_attempts: 3, early_failover: true }

# The tail of the healthy GPU by itself, for scale.
- name: fallback alone
  proxy:
    kind: tokenclock
    config:
      routing: { prefer: [b] }
