# Three models, two tenants and a hosted fallback behind one proxy. See docs/estate.md.
# To roll it out, start with `mode: observe`, and then try `mode: enforce` with `enforce_percent: 5`.
mode: enforce
backends:
  chat:
    urls: [http://127.0.0.1:8000, http://127.0.0.1:8001]
    max_concurrent_per_replica: 16
  code:
    urls: [http://127.0.0.1:8010, http://127.0.0.1:8011]
    max_concurrent_per_replica: 8
  embed:
    url: http://127.0.0.1:8020
    apis: [embeddings]
    max_concurrent: 32
  hosted:
    url: https://llm.example.com/v1
    api_key_env: HOSTED_API_KEY # It gets this key, and none of your internal headers.
    model: hosted-70b
    apis: [chat] # Calls in another API skip it.
    classes: [interactive] # Batch jobs wait for your own servers.
    max_concurrent: 8
routing: { prefer: [chat] } # Also for a model that no rule names, which that pool then refuses.
admission:
  tenant_header: x-tenant # `product` or `research`. Set it behind your authentication.
  max_per_tenant: 48
  batch_share: 0.5 # Jobs send `x-tokenclock-class: batch`.
deadlines:
  queue: 5s
  first_token: 5s
  first_token_per_1k_input: 250ms
  stall: 5s
  response: 1m # For calls that do not stream.
  response_per_1k_output: 30s
  total: 10m
# The first rule that matches applies. GET /v1/models lists the models that they name.
rules:
  - name: chat-batch
    match: { model: chat-70b, class: batch }
    deadlines: &patient { queue: 10m, first_token: 1m, stall: 30s, response: 10m, total: 30m }
  - name: chat-product # Only this tenant's prompts may leave the network.
    match: { model: chat-70b, headers: { x-tenant: product } }
    routing: { fallback: [hosted] }
  - name: chat
    match: { model: chat-70b }
  - name: code-batch
    match: { model: coder-32b, class: batch }
    routing: { prefer: [code] }
    deadlines: *patient
  - name: code
    match: { model: coder-32b }
    routing: { prefer: [code] }
    deadlines: { first_token: 10s, tool_call_stall: 2m }
  - name: embed # No fallback: another model's vectors would not fit your index.
    match: { model: embed-small }
    routing: { prefer: [embed] }
    deadlines: { response: 10s }
