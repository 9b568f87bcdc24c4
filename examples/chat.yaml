# yaml-language-server: $schema=../envoy/tokenclock.schema.json
# Interactive chat: somebody is watching, so a quick failover beats a long wait.
backends:
  a: { max_concurrent: 32 } # The most streams at which its gaps stay even; see `tokenclock probe`.
  b: { max_concurrent: 32 }
routing: { prefer: [a], fallback: [b] }
deadlines:
  queue: 1s
  first_token: 3s
  first_token_per_1k_input: 250ms # A long history takes longer to prefill.
  stall: 3s
  min_tokens_per_second: 3 # Slower than this, people give up anyway.
  total: 3m
retry:
  max_attempts: 2
  early_failover: true # Do not wait out `first_token` on a backend that usually needs far less.
max_output_tokens: 4096
