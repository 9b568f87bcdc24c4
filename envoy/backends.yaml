# One file of backends and budgets. The other YAML files in this folder are made from it:
#
#   tokenclock generate envoy envoy/backends.yaml --setup relay > envoy/relay.yaml
#
# It is the filter's configuration (docs/configuration.md), plus how Envoy reaches each backend and
# where it listens (docs/install.md). `tokenclock up --config` runs it as it is.

backends:
  local:
    url: http://127.0.0.1:8000
    max_concurrent: 32
  hosted:
    url: https://llm.example.com/openai/v1
    api_key_env: HOSTED_API_KEY
    model: small-8b

routing:
  prefer: [local]
  fallback: [hosted]

deadlines:
  queue: 2s
  first_token: 5s
  first_token_per_1k_input: 250ms
  stall: 3s
  total: 2m

proxy:
  listen: 127.0.0.1:10000
  admin: 127.0.0.1:9901
  module: /etc/envoy/tokenclock.wasm
  on_failure: reload
