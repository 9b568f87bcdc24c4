# yaml-language-server: $schema=../envoy/tokenclock.schema.json
# Reasoning models beside fast ones. No routing and no retries, so it also works as a drop-in.
deadlines: { first_token: 5s, first_token_per_1k_input: 250ms, stall: 5s, total: 3m }
rules:
  # Streamed reasoning counts as tokens, so only the whole answer needs more time.
  - name: shown-reasoning
    match: { model: "*r1*" }
    deadlines: { total: 20m }
  # Hidden reasoning is silence, before the first token and between the parts of an answer.
  - name: hidden-reasoning
    match: { model: "o3*" }
    deadlines: { first_token: 5m, stall: 2m, total: 20m }
