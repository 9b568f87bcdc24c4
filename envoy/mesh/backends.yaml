# The input of the manifests in this folder. Each says at its top which command wrote it.
mesh:
  namespace: llm
  module: oci://registry.example.com/tokenclock:0.1.0
  secret: tokenclock-keys

backends:
  local:
    url: http://vllm.models.svc:8000
    max_concurrent: 32
    refused_means_loading: true
  hosted:
    url: https://llm.example.com/openai/v1
    api_key_env: HOSTED_API_KEY

routing: { prefer: [local], fallback: [hosted] }
deadlines: { queue: 2s, first_token: 5s, first_token_per_1k_input: 250ms, stall: 3s, total: 5m }
status_path: /tokenclock/status
