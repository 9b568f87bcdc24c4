# Four replicas of one model as one backend. A failed call goes to a sibling, and calls that share a
# prompt's start go to the replica that has it cached. See docs/pools.md.
backends:
  gpus:
    # For a name with an address for each replica, such as a headless Service, write instead:
    #   url: http://vllm-headless:8000
    #   resolve: all
    urls:
      - http://127.0.0.1:8000
      - http://127.0.0.1:8001
      - http://127.0.0.1:8002
      - http://127.0.0.1:8003
    max_concurrent_per_replica: 16 # The backend's slots follow the pool's size.
routing:
  affinity_header: x-session-id # Where clients send it, it outranks the prompt's start.
deadlines:
  queue: 5s
  first_token: 5s
  first_token_per_1k_input: 250ms
  stall: 5s
  total: 5m
retry: { max_attempts: 3 }
