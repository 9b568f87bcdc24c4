# tokenclock in the relay set-up, for Envoy Gateway 1.7 or later, on a Kubernetes with image volumes.
# Written by `tokenclock generate envoy-gateway --setup relay`.
# After applying this, remove what an earlier set-up or backend has left:
#   kubectl delete envoy-gateway,envoyextensionpolicies,gateway-api -A -l 'tokenclock-gateway=tokenclock,tokenclock-namespace=llm,tokenclock-layout!=relay-5cc6ff7d'
---
# What the filter needs on the Gateway's listener and routes. Patch policies need
# extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRef:
    group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.name == 'envoy.filters.http.router')]"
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
                local:
                  filename: /etc/tokenclock/plugin.wasm
            failure_policy: FAIL_RELOAD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: include_request_attempt_count
      value: true
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # Ends the calls that would hang if the filter crashed. It matches only while the longest
      # `total` is the one that this was written for. Other calls take the next route.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: route
      value:
        cluster: tokenclock_inner
        timeout: 0s
        # The filter decides whether, when and where to retry, and asks for it with this header. The
        # count is high because each poll of a loading model is one more pass.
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
        upgrade_configs:
        - upgrade_type: websocket
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # A larger request is served, but never retried.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: request_body_buffer_limit
      value: 34603008
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # These tie the attempts of a call together.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: request_headers_to_add
      value:
      - header:
          key: x-tokenclock-call
          value: "%UNIQUE_ID%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
      - header:
          key: x-tokenclock-start
          value: "%START_TIME(%s%3f)%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: response_headers_to_remove
      value: [x-tokenclock-retry]
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: route
      value:
        cluster: tokenclock_inner
        timeout: 0s
        # The filter decides whether, when and where to retry, and asks for it with this header. The
        # count is high because each poll of a loading model is one more pass.
        retry_policy:
          retry_on: retriable-headers
          retriable_headers:
          - name: x-tokenclock-retry
            present_match: true
          num_retries: 10000
          retry_back_off:
            base_interval: 0.001s
            max_interval: 0.001s
        upgrade_configs:
        - upgrade_type: websocket
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # A larger request is served, but never retried.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: request_body_buffer_limit
      value: 34603008
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # These tie the attempts of a call together.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: request_headers_to_add
      value:
      - header:
          key: x-tokenclock-call
          value: "%UNIQUE_ID%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
      - header:
          key: x-tokenclock-start
          value: "%START_TIME(%s%3f)%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: response_headers_to_remove
      value: [x-tokenclock-retry]
---
# The same, for an Envoy Gateway with the runtime flag XDSNameSchemeV2. One of the two policies
# reports ResourceNotFound, which does no harm.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: tokenclock-by-port
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRef:
    group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: tcp-80
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.name == 'envoy.filters.http.router')]"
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
                local:
                  filename: /etc/tokenclock/plugin.wasm
            failure_policy: FAIL_RELOAD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: include_request_attempt_count
      value: true
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # Ends the calls that would hang if the filter crashed. It matches only while the longest
      # `total` is the one that this was written for. Other calls take the next route.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: route
      value:
        cluster: tokenclock_inner
        timeout: 0s
        # The filter decides whether, when and where to retry, and asks for it with this header. The
        # count is high because each poll of a loading model is one more pass.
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
        upgrade_configs:
        - upgrade_type: websocket
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # A larger request is served, but never retried.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: request_body_buffer_limit
      value: 34603008
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # These tie the attempts of a call together.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: request_headers_to_add
      value:
      - header:
          key: x-tokenclock-call
          value: "%UNIQUE_ID%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
      - header:
          key: x-tokenclock-start
          value: "%START_TIME(%s%3f)%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/0/*')]"
      path: response_headers_to_remove
      value: [x-tokenclock-retry]
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: route
      value:
        cluster: tokenclock_inner
        timeout: 0s
        # The filter decides whether, when and where to retry, and asks for it with this header. The
        # count is high because each poll of a loading model is one more pass.
        retry_policy:
          retry_on: retriable-headers
          retriable_headers:
          - name: x-tokenclock-retry
            present_match: true
          num_retries: 10000
          retry_back_off:
            base_interval: 0.001s
            max_interval: 0.001s
        upgrade_configs:
        - upgrade_type: websocket
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # A larger request is served, but never retried.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: request_body_buffer_limit
      value: 34603008
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # These tie the attempts of a call together.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: request_headers_to_add
      value:
      - header:
          key: x-tokenclock-call
          value: "%UNIQUE_ID%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
      - header:
          key: x-tokenclock-start
          value: "%START_TIME(%s%3f)%"
        append_action: OVERWRITE_IF_EXISTS_OR_ADD
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock/rule/2/match/1/*')]"
      path: response_headers_to_remove
      value: [x-tokenclock-retry]
---
# What those two lead to.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata:
  name: tokenclock-additions
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRef:
    group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: tokenclock_unknown_backend
    operation:
      op: add
      path: ""
      value:
        # It has no hosts, on purpose.
        name: tokenclock_unknown_backend
        load_assignment:
          cluster_name: tokenclock_unknown_backend
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: tokenclock_inner
    operation:
      op: add
      path: ""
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
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: tokenclock_inner
    operation:
      op: add
      path: ""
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
              # Keeps the client's stream open while attempts come and go. It needs the same
              # `vm_config` as the filter, and must come directly before it.
              - name: tokenclock_holder
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                  config:
                    name: tokenclock_holder
                    root_id: tokenclock_holder
                    vm_config:
                      vm_id: tokenclock
                      runtime: envoy.wasm.runtime.v8
                      code:
                        local:
                          filename: /etc/tokenclock/plugin.wasm
                    failure_policy: FAIL_RELOAD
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
                          filename: /etc/tokenclock/plugin.wasm
                    failure_policy: FAIL_RELOAD
                    # Lets the filter route by the request's body, and hold the response until its
                    # first token.
                    allow_on_headers_stop_iteration: true
                    configuration:
                      "@type": type.googleapis.com/google.protobuf.StringValue
                      value: |
                        {
                          "backends": {
                            "local": {
                              "max_concurrent": 32,
                              "refused_means_loading": true,
                              "cluster": "httproute/llm/tokenclock/rule/1"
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
                      cluster: httproute/llm/tokenclock/rule/0
                      timeout: 0s
                      host_rewrite_literal: llm.example.com
                      prefix_rewrite: /openai/
                    # One large read on top of what the filter holds must not end in a 413 or a 500.
                    request_body_buffer_limit: 34603008
                    # This backend gets its own key, from Envoy's environment, and not the client's.
                    request_headers_to_remove: [authorization, api-key, x-api-key, x-goog-api-key, cookie]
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
                  - match:
                      prefix: /
                      headers:
                      - name: x-tokenclock-backend
                        string_match:
                          exact: local
                    route:
                      timeout: 0s
                      host_rewrite_literal: "vllm.models.svc:8000"
                      # A Service with no ready pod has no cluster. Its calls must then fail as the
                      # backend's.
                      inline_cluster_specifier_plugin:
                        extension:
                          name: envoy.router.cluster_specifier_plugin.lua
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.router.cluster_specifiers.lua.v3.LuaConfig
                            source_code:
                              inline_string: |
                                function envoy_on_route(handle)
                                  local name = "httproute/llm/tokenclock/rule/1"
                                  return handle:getCluster(name) and name or "tokenclock_unknown_backend"
                                end
                            default_cluster: tokenclock_unknown_backend
                    # One large read on top of what the filter holds must not end in a 413 or a 500.
                    request_body_buffer_limit: 34603008
                  # The first backend also serves what the filter does not route, such as GET
                  # /v1/models.
                  - match:
                      prefix: /
                    route:
                      timeout: 0s
                      host_rewrite_literal: "vllm.models.svc:8000"
                      # A Service with no ready pod has no cluster. Its calls must then fail as the
                      # backend's.
                      inline_cluster_specifier_plugin:
                        extension:
                          name: envoy.router.cluster_specifier_plugin.lua
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.router.cluster_specifiers.lua.v3.LuaConfig
                            source_code:
                              inline_string: |
                                function envoy_on_route(handle)
                                  local name = "httproute/llm/tokenclock/rule/1"
                                  return handle:getCluster(name) and name or "tokenclock_unknown_backend"
                                end
                            default_cluster: tokenclock_unknown_backend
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
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: httproute/llm/tokenclock/rule/0
    operation:
      op: add
      path: /typed_extension_protocol_options
      value:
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
---
# Required. Envoy Gateway's buffers default to 32 KiB, and the filter's `buffer_limit` must never be
# above them.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRefs:
  - group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  connection:
    bufferLimit: "1024Ki"
  http2:
    # Over HTTP/2 the stream window is the buffer limit.
    initialStreamWindowSize: "1024Ki"
    initialConnectionWindowSize: "1Gi"
    # One invalid request must not cut the other calls on its connection.
    onInvalidMessage: TerminateStream
  # The default of 5 minutes would cut a call before its deadline.
  timeout:
    http:
      streamIdleTimeout: 3660s
  headers:
    # No client may pick a backend, even while the filter is down.
    earlyRequestHeaders:
      remove: [x-tokenclock-backend, x-tokenclock-call, x-tokenclock-start, x-envoy-attempt-count, x-tokenclock-replica, x-tokenclock-relay]
    # Otherwise a request with a header such as session_id gets a 400.
    withUnderscoresAction: Allow
  # Otherwise HTTP/1.0 gets a 426.
  http1:
    http10: {}
  # A model's name in a path may have an escaped slash, which by default gets a redirect. Mind this
  # where a policy on the same Gateway authorizes by path.
  path:
    escapedSlashesAction: KeepUnchanged
---
# Envoy's defaults stop at 1,024 streams. The filter has the limits.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRefs:
  - group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  circuitBreaker:
    maxConnections: 1000000
    maxPendingRequests: 1000000
    maxParallelRequests: 1000000
  # vLLM and llama.cpp close a connection after 5 idle seconds.
  timeout:
    http:
      connectionIdleTimeout: 4s
  # The filter finds a pool's replicas by the calls that it leaves unsteered.
  loadBalancer:
    type: RoundRobin
---
# Calls take the last rule, which a patch leads to the inner listener. The others only make Envoy
# Gateway give the proxy a cluster for each backend.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  parentRefs:
  - name: tokenclock
  rules:
  - matches:
    - path:
        type: PathPrefix
        value: /
      headers:
      - name: x-tokenclock-backend
        value: hosted
    backendRefs:
    - group: gateway.envoyproxy.io
      kind: Backend
      name: tokenclock-hosted
  - matches:
    - path:
        type: PathPrefix
        value: /
      headers:
      - name: x-tokenclock-backend
        value: local
    backendRefs:
    - name: vllm
      namespace: models
      port: 8000
  - matches:
    - path:
        type: PathPrefix
        value: /
      headers:
      - type: RegularExpression
        name: x-tokenclock-relay
        value: "302s/.*"
    - path:
        type: PathPrefix
        value: /
    backendRefs:
    - group: gateway.envoyproxy.io
      kind: Backend
      name: tokenclock.inner
---
# A rule needs a backend before a patch can lead it elsewhere. This one does not exist. It needs
# extensionApis.enableBackend in Envoy Gateway's own configuration.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: Backend
metadata:
  name: tokenclock.inner
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  endpoints:
  - fqdn:
      hostname: inner.tokenclock.invalid
      port: 80
---
# Where backend hosted is. It needs extensionApis.enableBackend in Envoy Gateway's own
# configuration.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: Backend
metadata:
  name: tokenclock-hosted
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  endpoints:
  - fqdn:
      hostname: llm.example.com
      port: 443
---
# How the certificate of backend hosted is verified.
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  name: tokenclock-hosted
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  targetRefs:
  - group: gateway.envoyproxy.io
    kind: Backend
    name: tokenclock-hosted
  validation:
    hostname: llm.example.com
    wellKnownCACertificates: System
---
# Lets the routes reach Services in another namespace.
apiVersion: gateway.networking.k8s.io/v1beta1
kind: ReferenceGrant
metadata:
  name: tokenclock-llm
  namespace: models
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  from:
  - group: gateway.networking.k8s.io
    kind: HTTPRoute
    namespace: llm
  to:
  - group: ""
    kind: Service
    name: vllm
---
# Whoever reaches this can spend the backends' keys: add a SecurityPolicy.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  gatewayClassName: eg
  infrastructure:
    parametersRef:
      group: gateway.envoyproxy.io
      kind: EnvoyProxy
      name: tokenclock
  listeners:
  - name: http
    protocol: HTTP
    port: 80
---
# The Gateway's pods.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: relay-5cc6ff7d
spec:
  provider:
    type: Kubernetes
    kubernetes:
      # What clients call, in the namespace of the proxy's pods.
      envoyService:
        type: ClusterIP
        name: tokenclock
      envoyDeployment:
        # Each replica has its own slots and its own view of each backend's health.
        replicas: 1
        pod:
          # The module. Image volumes are on from Kubernetes 1.35, and a feature gate before.
          volumes:
          - name: tokenclock
            image:
              reference: "registry.example.com/tokenclock:0.1.0"
        container:
          # The Secret goes into the namespace of the proxy's pods, usually envoy-gateway-system.
          env:
          - name: HOSTED_API_KEY
            valueFrom:
              secretKeyRef:
                name: tokenclock-keys
                key: HOSTED_API_KEY
          volumeMounts:
          - name: tokenclock
            mountPath: /etc/tokenclock
            readOnly: true
  # Open calls get their `total` when the filter's settings change or a pod ends. By default they
  # get 60 s. The pods' grace period follows this.
  shutdown:
    drainTimeout: 310s
  # The filter logs each change of a backend's state at this level.
  logging:
    level:
      default: warn
      wasm: info
  bootstrap:
    type: Merge
    value: |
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
      bootstrap_extensions:
      - name: envoy.bootstrap.internal_listener
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
