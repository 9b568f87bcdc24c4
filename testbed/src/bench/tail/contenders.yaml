- name: tokenclock
  proxy:
    kind: tokenclock
    config:
      routing: { prefer: [a], fallback: [b], probe_interval: 1s }
      deadlines: { first_token: 500ms, first_token_per_1k_input: 50ms, stall: 2s, total: 25s }
      retry: { max_attempts: 3 }
