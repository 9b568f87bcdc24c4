# A local server, and a hosted service for when it fails or is full. With its `url` keys this is a
# file for `tokenclock up` and `tokenclock generate`; they take those out for the filter.
backends:
  local:
    url: http://127.0.0.1:8000
    max_concurrent: 4
    # Cold starts: a server that unloads an idle model gets `model_load` on top of `first_token`.
    cold_after: 5m
    refused_means_loading: true
  hosted:
    url: https://llm.example.com/v1
    api_key_env: HOSTED_API_KEY
    # Output drift: another model words, formats and calls tools differently. Clients can tell by
    # the response header x-tokenclock-backend. Prompts also leave your network.
    model: small-8b
    # Cost: an outage sends all traffic here. This and `max_output_tokens` bound the spending rate.
    max_concurrent: 8
routing:
  prefer: [local]
  fallback: [hosted]
  signals: [failures, first_token] # Do not pay to escape jitter.
deadlines:
  queue: 5s
  model_load: 90s
  first_token: 10s
  first_token_per_1k_input: 1s
  stall: 10s
  total: 5m
retry: { max_attempts: 3, same_backend_first: true } # One brief fault does not leave home.
max_output_tokens: 2048
