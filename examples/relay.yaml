# Replicas that finish each other's answers, and a fallback for when they have no room. When one dies
# or stalls in mid-answer, another gets the text so far, and the client sees one answer. These are the
# settings that docs/performance.md measures. See docs/relay.md.
backends:
  gpus:
    urls:
      - http://127.0.0.1:8000
      - http://127.0.0.1:8001
      - http://127.0.0.1:8002
      - http://127.0.0.1:8003
    # What one server runs at once, as vLLM's --max-num-seqs. The rest wait here, for any replica.
    max_concurrent_per_replica: 12
    # For vLLM, SGLang and llama.cpp. `tokenclock probe --continuation` finds a server's method.
    continuation: continue_final_message
  spare:
    url: http://127.0.0.1:8004
    continuation: continue_final_message
    first_token: 8s
routing:
  prefer: [gpus]
  fallback: [spare]
  probe_interval: 1s # A busy pool needs its replicas back within seconds.
deadlines:
  queue: 30s
  first_token: 5s
  first_token_per_1k_input: 250ms
  stall: 2s # A frozen replica costs the reader this pause, and one prefill. Keep it above your longest healthy pause.
retry: { max_attempts: 6 } # A continuation is one of them, and so is a refused connection.
hedge: { after: auto } # A second replica starts when a first token is unusually late.
