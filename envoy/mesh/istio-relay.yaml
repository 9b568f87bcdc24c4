# tokenclock in the relay set-up, for Istio 1.28 or later.
# Written by `tokenclock generate istio --setup relay`.
# After applying this, remove what an earlier set-up or backend has left:
#   kubectl delete istio-io -A -l 'tokenclock-gateway=tokenclock,tokenclock-namespace=llm,tokenclock-layout!=relay-7117adf8'
---
# The relay: the module in its three places, the inner listener with the routes to the backends, and
# the way from the gateway's port to that listener.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  workloadSelector:
    labels:
      tokenclock-gateway: tokenclock
      tokenclock-namespace: llm
  configPatches:
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        # Writes the answer into the client's stream. It needs the same `vm_config` as the filter. A
        # compressor must come before it.
        name: tokenclock_writer
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: tokenclock_writer
            root_id: tokenclock_writer
            vm_config:
              vm_id: tokenclock
              runtime: envoy.wasm.runtime.v8
              code:
                # Istio's agent downloads this, and hands Envoy a file. It ignores `cluster`.
                remote:
                  http_uri:
                    uri: "oci://registry.example.com/tokenclock:0.1.0"
                    cluster: "_"
                    timeout: 30s
            failure_policy: FAIL_RELOAD
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        # Keeps the client's stream open while attempts come and go. It needs the same `vm_config`
        # as the filter, and must come directly before it.
        name: tokenclock_holder
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: tokenclock_holder
            root_id: tokenclock_holder
            vm_config:
              vm_id: tokenclock
              runtime: envoy.wasm.runtime.v8
              code:
                # Istio's agent downloads this, and hands Envoy a file. It ignores `cluster`.
                remote:
                  http_uri:
                    uri: "oci://registry.example.com/tokenclock:0.1.0"
                    cluster: "_"
                    timeout: 30s
            failure_policy: FAIL_RELOAD
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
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
                # Istio's agent downloads this, and hands Envoy a file. It ignores `cluster`.
                remote:
                  http_uri:
                    uri: "oci://registry.example.com/tokenclock:0.1.0"
                    cluster: "_"
                    timeout: 30s
            failure_policy: FAIL_RELOAD
            # Lets the filter route by the request's body, and hold the response until its first
            # token.
            allow_on_headers_stop_iteration: true
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: |
                {
                  "backends": {
                    "local": {
                      "max_concurrent": 32,
                      "refused_means_loading": true,
                      "cluster": "outbound|8000||vllm.models.svc.cluster.local"
                    },
                    "hosted": {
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
                    "steer_replicas": true,
                    "when_observing": "preferred"
                  },
                  "deadlines": {
                    "queue": "2s",
                    "first_token": "5s",
                    "first_token_per_1k_input": "250ms",
                    "stall": "3s",
                    "total": "5m"
                  },
                  "status_path": "/tokenclock/status",
                  "max_request_size": "32MiB",
                  "retry": {
                    "max_attempts": 3
                  }
                }
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter:
              name: envoy.filters.http.router
    patch:
      operation: INSERT_BEFORE
      value:
        name: tokenclock_writer
        config_discovery:
          config_source:
            ads: {}
            initial_fetch_timeout: 0s
          # If the download fails, the agent sends an RBAC filter instead: one that lets everything
          # pass with FAIL_OPEN, and nothing otherwise.
          type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm, type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC]
  - applyTo: VIRTUAL_HOST
    match:
      context: GATEWAY
    patch:
      operation: REPLACE
      value:
        name: front
        domains: ["*"]
        include_request_attempt_count: true
        routes:
        # Ends the calls that would hang if the filter crashed. It matches only while the longest
        # `total` is the one that this was written for. Other calls take the next route.
        - match:
            prefix: /
            headers:
            - name: x-tokenclock-relay
              string_match:
                prefix: "302s/"
          route:
            cluster: tokenclock_inner
            timeout: 0s
            # The filter decides whether, when and where to retry, and asks for it with this header.
            # The count is high because each poll of a loading model is one more pass.
            retry_policy:
              retry_on: retriable-headers
              retriable_headers:
              - name: x-tokenclock-retry
                present_match: true
              num_retries: 10000
              retry_back_off:
                base_interval: 0.001s
                max_interval: 0.001s
            idle_timeout: 302s
            # How long a client may take to read a complete answer. Envoy may otherwise take
            # `idle_timeout` for it.
            flush_timeout: 3660s
          # A larger request is served, but never retried.
          request_body_buffer_limit: 34603008
          # These tie the attempts of a call together.
          request_headers_to_add:
          - header:
              key: x-tokenclock-call
              value: "%UNIQUE_ID%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-start
              value: "%START_TIME(%s%3f)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          response_headers_to_remove: [x-tokenclock-retry]
        - match:
            prefix: /
          route:
            cluster: tokenclock_inner
            timeout: 0s
            # The filter decides whether, when and where to retry, and asks for it with this header.
            # The count is high because each poll of a loading model is one more pass.
            retry_policy:
              retry_on: retriable-headers
              retriable_headers:
              - name: x-tokenclock-retry
                present_match: true
              num_retries: 10000
              retry_back_off:
                base_interval: 0.001s
                max_interval: 0.001s
          # A larger request is served, but never retried.
          request_body_buffer_limit: 34603008
          # These tie the attempts of a call together.
          request_headers_to_add:
          - header:
              key: x-tokenclock-call
              value: "%UNIQUE_ID%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-start
              value: "%START_TIME(%s%3f)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          response_headers_to_remove: [x-tokenclock-retry]
  - applyTo: LISTENER
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        # The second hop: each attempt passes the filter here. It has no port.
        name: tokenclock_inner
        internal_listener: {}
        # The filter holds requests and events below this limit. Its `buffer_limit` must not be
        # above it.
        per_connection_buffer_limit_bytes: 1048576
        filter_chains:
        - filters:
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: tokenclock_inner
              http_filters:
              # The session filter writes the replica's address into responses, after a route's
              # `response_headers_to_remove` has run. This takes it out again.
              - name: envoy.filters.http.header_mutation
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                  mutations:
                    response_mutations:
                    - remove: x-tokenclock-replica
              - name: tokenclock_holder
                config_discovery:
                  config_source:
                    ads: {}
                    initial_fetch_timeout: 0s
                  # If the download fails, the agent sends an RBAC filter instead: one that lets
                  # everything pass with FAIL_OPEN, and nothing otherwise.
                  type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm, type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC]
              - name: tokenclock
                config_discovery:
                  config_source:
                    ads: {}
                    initial_fetch_timeout: 0s
                  # If the download fails, the agent sends an RBAC filter instead: one that lets
                  # everything pass with FAIL_OPEN, and nothing otherwise.
                  type_urls: [type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm, type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC]
              # Sends a request to the replica that the filter names, so it must come after the
              # filter. If that replica is gone or unhealthy, the load balancer picks another.
              - name: envoy.filters.http.stateful_session
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.stateful_session.v3.StatefulSession
                  session_state:
                    name: envoy.http.stateful_session.header
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.stateful_session.header.v3.HeaderBasedSessionState
                      name: x-tokenclock-replica
              # Some backend does not get these headers, but `local_reply_config` needs them
              # afterwards.
              - name: envoy.filters.http.header_to_metadata
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                  request_rules:
                  - header: x-tokenclock-backend
                    on_header_present:
                      metadata_namespace: tokenclock
                      key: x-tokenclock-backend
                  - header: x-tokenclock-start
                    on_header_present:
                      metadata_namespace: tokenclock
                      key: x-tokenclock-start
                  - header: x-envoy-attempt-count
                    on_header_present:
                      metadata_namespace: tokenclock
                      key: x-envoy-attempt-count
              # Istio's own filter, which names the protocol in the TLS handshake with a backend. It
              # goes by the route, so it must come after the filter has chosen one.
              - name: istio.alpn
                typed_config:
                  "@type": type.googleapis.com/istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig
                  alpn_override:
                  - upstream_protocol: HTTP10
                    alpn_override: [istio-http/1.0, istio, http/1.0]
                  - upstream_protocol: HTTP11
                    alpn_override: [istio-http/1.1, istio, http/1.1]
                  - upstream_protocol: HTTP2
                    alpn_override: [istio-h2, istio, h2]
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
                      cluster: "outbound|80||tokenclock-hosted.internal"
                      timeout: 0s
                      host_rewrite_literal: llm.example.com
                      prefix_rewrite: /openai/
                    # One large read on top of what the filter holds must not end in a 413 or a 500.
                    request_body_buffer_limit: 34603008
                    # This backend gets its own key, from Envoy's environment, and not the client's.
                    request_headers_to_remove: [authorization, api-key, x-api-key, x-goog-api-key, cookie, x-envoy-peer-metadata, x-envoy-peer-metadata-id, x-forwarded-client-cert]
                    request_headers_to_add:
                    - header:
                        key: authorization
                        value: "Bearer %ENVIRONMENT(HOSTED_API_KEY)%"
                      append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  # After a reload the filter may name a backend that is not here. No other may
                  # answer in its name, so the attempt fails, and the filter goes on to the next.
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
                      cluster: "outbound|8000||vllm.models.svc.cluster.local"
                      timeout: 0s
                      host_rewrite_literal: "vllm.models.svc:8000"
                    # One large read on top of what the filter holds must not end in a 413 or a 500.
                    request_body_buffer_limit: 34603008
                  # Only Envoy needs this header.
                  request_headers_to_remove: [x-tokenclock-replica]
                # The mesh's clusters come and go. A missing one must not fail the listener.
                validate_clusters: false
              # Longer than any `total`. Envoy's default of 5 minutes would cut a call before its
              # deadline.
              stream_idle_timeout: 3660s
              # Over HTTP/2 the stream window is the buffer limit. Where the filter runs, it must
              # also fit `max_request_size`.
              http2_protocol_options:
                initial_stream_window_size: 34603008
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
              # One line of JSON for each attempt, on standard output; `tokenclock report` reads
              # them. Other requests leave an empty line.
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
              local_reply_config:
                # When a backend resets while its headers are held, Envoy's own reply bypasses the
                # filter. These say what the filter would have said.
                mappers:
                # Ask for another pass, on which the filter decides. Should it not, the retries end
                # after the most attempts that it allows, plus the polls of a loading model that fit
                # in the call's age.
                - filter:
                    extension_filter:
                      name: envoy.access_loggers.extension_filters.cel
                      typed_config:
                        "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                        expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (int(metadata.filter_metadata['tokenclock']['x-envoy-attempt-count']) <= 16 || (int(metadata.filter_metadata['tokenclock']['x-envoy-attempt-count']) <= 16 + 4 * (int(request.time) - int(metadata.filter_metadata['tokenclock']['x-tokenclock-start']) / 1000) && (int(request.time) - int(metadata.filter_metadata['tokenclock']['x-tokenclock-start']) / 1000) <= 3600))"
                  status_code: 503
                  headers_to_add:
                  - header:
                      key: x-tokenclock-reason
                      value: upstream_error
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  - header:
                      key: x-tokenclock-retry
                      value: reset
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  body_format_override:
                    content_type: application/json
                    text_format_source:
                      inline_string: "{\"error\":{\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"type\":\"overloaded_error\",\"param\":null,\"code\":\"upstream_error\"}}"
                - filter:
                    extension_filter:
                      name: envoy.access_loggers.extension_filters.cel
                      typed_config:
                        "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                        expression: "response.code_details.startsWith('upstream_reset_after_response_started')"
                  status_code: 503
                  headers_to_add:
                  - header:
                      key: x-tokenclock-reason
                      value: upstream_error
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  - header:
                      key: x-tokenclock-backend
                      value: "%DYNAMIC_METADATA(tokenclock:x-tokenclock-backend)%"
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  body_format_override:
                    content_type: application/json
                    text_format_source:
                      inline_string: "{\"error\":{\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"type\":\"overloaded_error\",\"param\":null,\"code\":\"upstream_error\"}}"
                # Envoy's own words for a failed connection can hold the replica's address.
                - filter:
                    response_flag_filter:
                      flags: [UF]
                  body:
                    inline_string: "upstream connect error"
              # Room for the headers that the two hops add to a client's or a backend's.
              max_request_headers_kb: 96
              common_http_protocol_options:
                max_headers_count: 200
              # An invalid request must fail alone here, whatever becomes of the HTTP/2 options.
              stream_error_on_invalid_http_message: true
---
# Protocols, buffer limits, reserved headers and the access log on the gateway.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tokenclock-settings
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  workloadSelector:
    labels:
      tokenclock-gateway: tokenclock
      tokenclock-namespace: llm
  configPatches:
  - applyTo: LISTENER
    match:
      context: GATEWAY
    patch:
      operation: MERGE
      value:
        per_connection_buffer_limit_bytes: 1048576
  - applyTo: NETWORK_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
    patch:
      operation: MERGE
      value:
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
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
              - remove: x-tokenclock-replica
              - remove: x-tokenclock-relay
  - applyTo: CLUSTER
    match:
      context: GATEWAY
      cluster:
        name: "outbound|80||tokenclock-hosted.internal"
    patch:
      operation: MERGE
      value:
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
  - applyTo: CLUSTER
    match:
      context: GATEWAY
      cluster:
        name: "outbound|8000||vllm.models.svc.cluster.local"
    patch:
      operation: MERGE
      value:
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
  - applyTo: CLUSTER
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        # It has no hosts, on purpose.
        name: tokenclock_unknown_backend
        load_assignment:
          cluster_name: tokenclock_unknown_backend
  - applyTo: CLUSTER
    match:
      context: GATEWAY
    patch:
      operation: ADD
      value:
        name: tokenclock_inner
        load_assignment:
          cluster_name: tokenclock_inner
          endpoints:
          - lb_endpoints:
            - endpoint:
                address:
                  envoy_internal_address:
                    server_listener_name: tokenclock_inner
        # Envoy's defaults stop at 1,024 streams and 3 retries. The filter has the limits.
        circuit_breakers:
          thresholds:
          - max_connections: 1000000
            max_pending_requests: 1000000
            max_requests: 1000000
            max_retries: 1000000
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            # HTTP/2 needs less memory here than HTTP/1.1.
            common_http_protocol_options:
              # After 250 early resets an Envoy at the other end takes a connection for an attack
              # and closes it with all its streams. Clients that give up must not cause that.
              max_requests_per_connection: 200
              # Room for the headers that the two hops add to a client's or a backend's.
              max_headers_count: 200
              max_response_headers_kb: 96
              # A pod that ends waits until it has no connections, and these count too.
              idle_timeout: 10s
            explicit_http_config:
              http2_protocol_options:
                initial_stream_window_size: 1048576
                initial_connection_window_size: 2147483647
                # Calls share a connection. Without this, one invalid request or reply closes it and
                # cuts them all.
                override_stream_error_on_invalid_http_message: true
                # A WebSocket crosses HTTP/2 as a CONNECT.
                allow_connect: true
---
# The gateway's port.
apiVersion: networking.istio.io/v1
kind: Gateway
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  selector:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
  servers:
  # Plain HTTP, whatever a PeerAuthentication says. `mesh.mutual_tls` changes that.
  - port:
      number: 80
      name: llm
      protocol: HTTP
    hosts: ["*"]
---
# This makes Istio give the gateway the backends' clusters. The routes that calls take are in the
# EnvoyFilter, so a change here has no effect on them.
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  hosts: ["*"]
  gateways: [tokenclock]
  exportTo: ["."]
  http:
  - name: hosted
    match:
    - uri:
        prefix: /
      headers:
        x-tokenclock-backend:
          exact: hosted
    route:
    - destination:
        host: tokenclock-hosted.internal
        port:
          number: 80
    rewrite:
      authority: llm.example.com
      uri: /openai/
    headers:
      request:
        set:
          authorization: "Bearer %ENVIRONMENT(HOSTED_API_KEY)%"
        remove: [api-key, x-api-key, x-goog-api-key, cookie, x-envoy-peer-metadata, x-envoy-peer-metadata-id, x-forwarded-client-cert]
  - name: local
    match:
    - uri:
        prefix: /
    route:
    - destination:
        host: vllm.models.svc.cluster.local
        port:
          number: 8000
    rewrite:
      authority: "vllm.models.svc:8000"
---
# Where backend hosted is.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
metadata:
  name: tokenclock-hosted
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  hosts: [tokenclock-hosted.internal]
  exportTo: ["."]
  location: MESH_EXTERNAL
  resolution: DNS
  ports:
  - number: 80
    name: http
    protocol: HTTP
  endpoints:
  - address: llm.example.com
    ports:
      http: 443
---
# How the gateway speaks to backend hosted.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: tokenclock-hosted
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  host: tokenclock-hosted.internal
  workloadSelector:
    matchLabels:
      tokenclock-gateway: tokenclock
      tokenclock-namespace: llm
  trafficPolicy:
    tls:
      mode: SIMPLE
      sni: llm.example.com
      subjectAltNames: [llm.example.com]
      # A file in the gateway's pod.
      caCertificates: /etc/ssl/certs/ca-certificates.crt
---
# The gateway's pods. Istio's injector fills in the proxy.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  # Each replica has its own slots and its own view of each backend's health.
  replicas: 1
  selector:
    matchLabels:
      tokenclock-gateway: tokenclock
      tokenclock-namespace: llm
  template:
    metadata:
      labels:
        tokenclock-gateway: tokenclock
        tokenclock-namespace: llm
        sidecar.istio.io/inject: "true"
      annotations:
        inject.istio.io/templates: gateway
        # Open calls get their `total` when a listener changes or the pod ends. By default they get
        # 45 s and 5 s. A pod ends sooner once downstream_cx_active is zero.
        # Envoy tells the filter a cluster's size from the gauge membership_total, which Istio drops
        # by default. The filter would then take a pool for one server.
        proxy.istio.io/config: "{\"drainDuration\":\"310s\",\"terminationDrainDuration\":\"310s\",\"proxyMetadata\":{\"EXIT_ON_ZERO_ACTIVE_CONNECTIONS\":\"true\"},\"proxyStatsMatcher\":{\"inclusionSuffixes\":[\"downstream_cx_active\",\"membership_total\"]}}"
        # The filter's metric labels and buckets. A proxy reads these only when it starts.
        sidecar.istio.io/extraStatTags: "backend,rule,input_band,token_type,reason,mode,verdict,signal,state,kind,result,tier"
        sidecar.istio.io/statsHistogramBuckets: "{\"wasmcustom.tokenclock_queue_wait_ms\":[5,25,50,100,250,500,1000,2000,3000,5000,10000,20000,30000,60000,120000,300000],\"wasmcustom.gen_ai_server_time_to_first_token_ms\":[5,25,50,100,250,500,1000,2000,3000,5000,10000,20000,30000,60000,120000,300000],\"wasmcustom.tokenclock_longest_gap_ms\":[5,25,50,100,250,500,1000,2000,3000,5000,10000,20000,30000,60000,120000,300000],\"wasmcustom.gen_ai_server_time_per_output_token_ms\":[5,10,15,20,30,40,50,75,100,150,200,300,500,1000,2500],\"wasmcustom.tokenclock_gap_cv_percent\":[5,10,20,30,40,50,60,80,100,150,200,300,500],\"wasmcustom.gen_ai_server_request_duration_ms\":[100,250,500,1000,2500,5000,10000,20000,40000,80000,160000,320000,900000,3600000],\"wasmcustom.gen_ai_client_token_usage\":[4,16,64,256,512,1024,2048,4096,8192,16384,32768,65536,131072,262144,1048576]}"
        # The filter logs each change of a backend's state at this level.
        sidecar.istio.io/componentLogLevel: "misc:error,wasm:info"
    spec:
      terminationGracePeriodSeconds: 315
      containers:
      - name: istio-proxy
        image: auto
        env:
        - name: HOSTED_API_KEY
          valueFrom:
            secretKeyRef:
              name: tokenclock-keys
              key: HOSTED_API_KEY
---
# What clients call. Whoever reaches it can spend the backends' keys: add an AuthorizationPolicy.
apiVersion: v1
kind: Service
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-7117adf8
spec:
  selector:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
  ports:
  - name: http
    port: 80
    targetPort: 8080
