# tokenclock in the drop-in set-up: deadlines, admission, metrics and routing of new requests.
# Written by `tokenclock generate envoy --setup drop-in`, for Envoy 1.36 or later.
static_resources:
  listeners:
  - name: front
    address:
      socket_address:
        address: "127.0.0.1"
        port_value: 10000
    # The filter holds requests and events below this limit. Its `buffer_limit` must not be above
    # it.
    per_connection_buffer_limit_bytes: 1048576
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: front
          http_filters:
          - name: tokenclock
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
                      filename: /etc/envoy/tokenclock.wasm
                failure_policy: FAIL_RELOAD
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: |
                    {
                      "backends": {
                        "local": {
                          "max_concurrent": 32
                        },
                        "hosted": {
                          "model": "small-8b",
                          "own_key": true
                        }
                      },
                      "routing": {
                        "prefer": [
                          "local"
                        ],
                        "fallback": [
                          "hosted"
                        ],
                        "when_observing": "preferred"
                      },
                      "deadlines": {
                        "queue": "2s",
                        "first_token": "5s",
                        "first_token_per_1k_input": "250ms",
                        "stall": "3s",
                        "total": "2m"
                      }
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          route_config:
            virtual_hosts:
            - name: backends
              domains: ["*"]
              # The filter names its choice in a header. Route timeouts are off: it has the
              # deadlines.
              routes:
              - match:
                  prefix: /
                  headers:
                  - name: x-tokenclock-backend
                    string_match:
                      exact: hosted
                route:
                  cluster: hosted
                  timeout: 0s
                  host_rewrite_literal: llm.example.com
                  prefix_rewrite: /openai/
                # One large read on top of what the filter holds must not end in a 413 or a 500.
                request_body_buffer_limit: 33554432
                # This backend gets its own key, from Envoy's environment, and not the client's.
                request_headers_to_remove: [authorization, api-key, x-api-key, x-goog-api-key, cookie]
                request_headers_to_add:
                - header:
                    key: authorization
                    value: "Bearer %ENVIRONMENT(HOSTED_API_KEY)%"
                  append_action: OVERWRITE_IF_EXISTS_OR_ADD
              # After a reload the filter may name a backend that is not here. No other may answer
              # in its name, so the attempt fails, and the filter goes on to the next.
              - match:
                  prefix: /
                  headers:
                  - name: x-tokenclock-backend
                    present_match: true
                  - name: x-tokenclock-backend
                    string_match:
                      exact: local
                    invert_match: true
                route:
                  cluster: tokenclock_unknown_backend
                  timeout: 0s
              # The first backend also serves what the filter does not route, such as GET
              # /v1/models.
              - match:
                  prefix: /
                route:
                  cluster: local
                  timeout: 0s
                  host_rewrite_literal: "127.0.0.1:8000"
                # One large read on top of what the filter holds must not end in a 413 or a 500.
                request_body_buffer_limit: 33554432
          # Longer than any `total`. Envoy's default of 5 minutes would cut a call before its
          # deadline.
          stream_idle_timeout: 3660s
          # Over HTTP/2 the stream window is the buffer limit. Where the filter runs, it must also
          # fit `max_request_size`.
          http2_protocol_options:
            initial_stream_window_size: 1048576
            initial_connection_window_size: 2147483647
            # Calls share a connection. Without this, one invalid request or reply closes it and
            # cuts them all.
            override_stream_error_on_invalid_http_message: true
            # A WebSocket crosses HTTP/2 as a CONNECT.
            allow_connect: true
          # A WebSocket passes to the first backend. The filter does not guard it.
          upgrade_configs:
          - upgrade_type: websocket
          # Keep the backend's `server` header.
          server_header_transformation: APPEND_IF_ABSENT
          access_log:
          # One line of JSON for each attempt, on standard output; `tokenclock report` reads them.
          # Other requests leave an empty line.
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                omit_empty_values: true
                text_format_source:
                  inline_string: "%FILTER_STATE(wasm.tokenclock:PLAIN)%\n"
          # Why Envoy could not reach a backend, on standard error.
          - filter:
              response_flag_filter:
                flags: [UF, UH, UO, UC, UR, UPE]
            name: envoy.access_loggers.stderr
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StderrAccessLog
              log_format:
                omit_empty_values: true
                text_format_source:
                  inline_string: "backend %UPSTREAM_CLUSTER% failed: %RESPONSE_CODE_DETAILS%\n"
          # Otherwise an HTTP/1.1 client learns of a reset only a second later.
          delayed_close_timeout: 0s
          http_protocol_options:
            # Otherwise HTTP/1.0, which some proxies and load testers speak, gets a 426.
            accept_http_10: true
            default_host_for_http_10: localhost
            # Some clients offer an upgrade, such as to TLS, with ordinary requests. Decline any but
            # `websocket` and serve the request, which would otherwise get a 403.
            ignore_http_11_upgrade:
            - safe_regex:
                regex: "[^Ww].*"
          # No client may pick a backend or pose as the front hop, even while the filter is down.
          # Envoy removes x-envoy-retry-on and its kin by itself.
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-tokenclock-backend
              - remove: x-tokenclock-call
              - remove: x-tokenclock-start
              - remove: x-envoy-attempt-count
  clusters:
  - name: local
    load_assignment:
      cluster_name: local
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: "127.0.0.1"
                port_value: 8000
    # Envoy's defaults stop at 1,024 streams and 3 retries. The filter has the limits.
    circuit_breakers:
      thresholds:
      - max_connections: 1000000
        max_pending_requests: 1000000
        max_requests: 1000000
        max_retries: 1000000
    # Small reads keep a burst from overflowing the listener's buffer while the filter holds it.
    per_connection_buffer_limit_bytes: 32768
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        # vLLM and llama.cpp close a connection after 5 idle seconds. Do not race them for it.
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
          http_protocol_options: {}
  - name: hosted
    load_assignment:
      cluster_name: hosted
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: llm.example.com
                port_value: 443
    # Envoy's defaults stop at 1,024 streams and 3 retries. The filter has the limits.
    circuit_breakers:
      thresholds:
      - max_connections: 1000000
        max_pending_requests: 1000000
        max_requests: 1000000
        max_retries: 1000000
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    # Small reads keep a burst from overflowing the listener's buffer while the filter holds it.
    per_connection_buffer_limit_bytes: 32768
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http_protocol_options: {}
        # This backend does not get these headers, whether a client or Envoy has set them.
        http_filters:
        - name: envoy.filters.http.header_mutation
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
            mutations:
              request_mutations:
              - remove: forwarded
              - remove_on_match:
                  key_matcher:
                    prefix: x-forwarded-
              - remove: x-real-ip
              - remove_on_match:
                  key_matcher:
                    prefix: x-envoy-
              - remove_on_match:
                  key_matcher:
                    prefix: x-tokenclock-
              - remove: openai-organization
              - remove: openai-project
              - remove: x-goog-user-project
              # These filters replace the router's own, and no backend may ask for a retry.
              response_mutations:
              - remove: x-tokenclock-retry
        - name: envoy.filters.http.upstream_codec
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        common_tls_context:
          alpn_protocols: [http/1.1]
          # As a client, Envoy stops at TLS 1.2 unless told otherwise.
          tls_params:
            tls_maximum_protocol_version: TLSv1_3
          # Without this Envoy accepts any certificate.
          validation_context:
            trusted_ca:
              filename: /etc/ssl/certs/ca-certificates.crt
            match_typed_subject_alt_names:
            - san_type: DNS
              matcher:
                exact: llm.example.com
        sni: llm.example.com
  # It has no hosts, on purpose.
  - name: tokenclock_unknown_backend
    load_assignment:
      cluster_name: tokenclock_unknown_backend
# Metrics are at /stats/prometheus. This port can also stop Envoy: keep it private.
admin:
  address:
    socket_address:
      address: "127.0.0.1"
      port_value: 9901
stats_config:
  # A wasm filter can put labels only into a metric's name. These take them out again.
  stats_tags:
  - tag_name: backend
    regex: "(backend=\\.=(.*?);\\.;)"
  - tag_name: rule
    regex: "(rule=\\.=(.*?);\\.;)"
  - tag_name: input_band
    regex: "(input_band=\\.=(.*?);\\.;)"
  - tag_name: token_type
    regex: "(token_type=\\.=(.*?);\\.;)"
  - tag_name: reason
    regex: "(reason=\\.=(.*?);\\.;)"
  - tag_name: mode
    regex: "(mode=\\.=(.*?);\\.;)"
  - tag_name: verdict
    regex: "(verdict=\\.=(.*?);\\.;)"
  - tag_name: signal
    regex: "(signal=\\.=(.*?);\\.;)"
  - tag_name: state
    regex: "(state=\\.=(.*?);\\.;)"
  - tag_name: kind
    regex: "(kind=\\.=(.*?);\\.;)"
  - tag_name: result
    regex: "(result=\\.=(.*?);\\.;)"
  - tag_name: tier
    regex: "(tier=\\.=(.*?);\\.;)"
  # Envoy's default buckets are too coarse for token gaps, and do not suit counts.
  histogram_bucket_settings:
  - match:
      prefix: wasmcustom.tokenclock_queue_wait_ms
    buckets: [5, 25, 50, 100, 250, 500, 1000, 2000, 3000, 5000, 10000, 20000, 30000, 60000, 120000, 300000]
  - match:
      prefix: wasmcustom.gen_ai_server_time_to_first_token_ms
    buckets: [5, 25, 50, 100, 250, 500, 1000, 2000, 3000, 5000, 10000, 20000, 30000, 60000, 120000, 300000]
  - match:
      prefix: wasmcustom.tokenclock_longest_gap_ms
    buckets: [5, 25, 50, 100, 250, 500, 1000, 2000, 3000, 5000, 10000, 20000, 30000, 60000, 120000, 300000]
  - match:
      prefix: wasmcustom.gen_ai_server_time_per_output_token_ms
    buckets: [5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000, 2500]
  - match:
      prefix: wasmcustom.tokenclock_gap_cv_percent
    buckets: [5, 10, 20, 30, 40, 50, 60, 80, 100, 150, 200, 300, 500]
  - match:
      prefix: wasmcustom.gen_ai_server_request_duration_ms
    buckets: [100, 250, 500, 1000, 2500, 5000, 10000, 20000, 40000, 80000, 160000, 320000, 900000, 3600000]
  - match:
      prefix: wasmcustom.gen_ai_client_token_usage
    buckets: [4, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144, 1048576]
