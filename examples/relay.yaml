# Two replicas that finish each other's answers. When one dies or stalls in mid-answer, the other gets
# the text so far, and the client sees one answer. See docs/relay.md.
backends:
  gpus:
    urls:
      - http://127.0.0.1:8000
      - http://127.0.0.1:8001
    max_concurrent_per_replica: 16
    # For vLLM, SGLang and llama.cpp. `tokenclock probe --continuation` finds a server's method.
    continuation: continue_final_message
deadlines:
  first_token: 10s
  first_token_per_1k_input: 250ms
  stall: 3s # A frozen replica costs the reader this pause, and one prefill.
  total: 5m
retry: { max_attempts: 3 } # A continuation is one of them.
hedge:
  after: auto # A second replica starts when the first token is later than 19 in 20.
  budget_ratio: 0.1 # Each hedge repeats a prefill, so at most one call in ten gets one.
