# tokenclock in the drop-in set-up: deadlines, admission, metrics and routing of new requests.
# Written by `tokenclock generate envoy --setup drop-in`, for Envoy 1.36 or later.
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
