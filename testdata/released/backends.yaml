backends:
  local:
    url: http://vllm.llm.svc.cluster.local:8001
    http2: true
    max_concurrent: 24
  hosted:
    url: https://llm.example.com/openai/v1
    api_key_env: HOSTED_API_KEY
    api_key_header: api-key
    headers: { x-project: search }
    ca_file: /etc/envoy/hosted-ca.pem
proxy:
  listen: 127.0.0.1:10080
  admin: 127.0.0.1:9911
  module: /etc/envoy/filter.wasm
  on_failure: open
mesh:
  name: guard
  namespace: inference
  module: oci://registry.example/guard:1
  sha256: "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
  secret: provider-keys
  replicas: 7
  root_namespace: mesh-root
  gateway_class: edge
