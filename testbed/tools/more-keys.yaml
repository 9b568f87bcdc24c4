# For `make test-manifests-server`: the keys that envoy/mesh/backends.yaml leaves out.
mesh:
  module: oci://registry.example.com/tokenclock:0.1.0
  sha256: 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pull_secret: registry
  replicas: 2

proxy:
  on_failure: open
  tracing: { url: "http://collector.tracing.svc:4318" }

backends:
  headless: { url: "http://vllm.models.svc:8000", resolve: all }
  named: { urls: ["http://gpu-1.example.com:8000/team", "http://gpu-2.example.com:8000/team"] }
  numbered: { urls: ["http://192.0.2.1:8000", "http://192.0.2.2:8000"], http2: true }
  hosted:
    url: https://llm.example.com/openai/v1
    api_key_env: HOSTED_API_KEY
    api_key_header: x-key
    ca_file: /etc/hosted/ca.pem

admission: { tenant_header: x-tenant }
deadlines: { total: 30h }
