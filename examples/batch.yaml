# yaml-language-server: $schema=../envoy/tokenclock.schema.json
# Batch jobs beside interactive traffic on one server. Jobs send `x-tokenclock-class: batch`.
backends:
  a: { max_concurrent: 32 }
routing: { prefer: [a] }
admission:
  batch_share: 0.5 # Half of the slots stay free for people, who also go first in the queue.
  max_queued: 512
deadlines: { queue: 2s, first_token: 5s, first_token_per_1k_input: 250ms, stall: 5s, total: 3m }
rules:
  - name: batch
    match: { class: batch }
    # With this `hold`, even a stream of keep-alives that misses its first token gets an HTTP error.
    deadlines: { queue: 10m, first_token: 1m, hold: 12m, stall: 30s, total: 30m }
