# tokenclock in the held set-up: deadlines, admission, metrics, routing, and HTTP errors until the
# first token.
# Written by `tokenclock generate envoy --setup held`, for Envoy 1.36 or later.
resources:
- "@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig
  name: tokenclock
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
    config:
      # Health and slots are kept under these two names. Keep them across reloads.
      name: tokenclock
      vm_config:
        vm_id: tokenclock
        runtime: envoy.wasm.runtime.v8
        code:
          local:
            filename: /tmp/upgrade/released.wasm
      failure_policy: FAIL_RELOAD
      # Lets the filter route by the request's body, and hold the response until its first token.
      allow_on_headers_stop_iteration: true
      configuration:
        "@type": type.googleapis.com/google.protobuf.StringValue
        value: |
          {
            "backends": {
              "a": {
                "max_concurrent": 3
              }
            },
            "deadlines": {
              "queue": "5m",
              "stall": "1m"
            },
            "region": "released",
            "status_path": "/tokenclock/status"
          }
