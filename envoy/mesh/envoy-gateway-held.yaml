# tokenclock in the held set-up, for Envoy Gateway 1.7 or later.
# Written by `tokenclock generate envoy-gateway --setup held`.
# After applying this, remove what an earlier set-up or backend has left:
#   kubectl delete envoy-gateway,envoyextensionpolicies,gateway-api -A -l 'tokenclock-gateway=tokenclock,tokenclock-namespace=llm,tokenclock-layout!=held-84bbc4da'
---
# The filter. To put it on a Gateway that you already have, change `targetRefs` here and in the
# ClientTrafficPolicy.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: held-84bbc4da
spec:
  targetRefs:
  - group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  wasm:
  - name: tokenclock
    code:
      type: Image
      image:
        url: "registry.example.com/tokenclock:0.1.0"
    # Envoy Gateway cannot restart a crashed filter. It serves without it, or answers 503.
    failOpen: false
    config:
      backends:
        local:
          max_concurrent: 32
          refused_means_loading: true
          cluster: httproute/llm/tokenclock/rule/1
        hosted:
          own_key: true
      routing:
        prefer: [local]
        fallback: [hosted]
        steer_replicas: true
        when_observing: preferred
      deadlines:
        queue: 2s
        first_token: 5s
        first_token_per_1k_input: 250ms
        stall: 3s
        total: 5m
      status_path: /tokenclock/status
      max_request_size: "32MiB"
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
    tokenclock-layout: held-84bbc4da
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
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.typed_config.config.name == 'tokenclock')].typed_config.config"
      path: allow_on_headers_stop_iteration
      value: true
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config"
      path: local_reply_config
      value:
        # When a backend resets while its headers are held, Envoy's own reply bypasses the filter.
        # These say what the filter would have said.
        mappers:
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/v1/messages\") || request.url_path.endsWith(\"streamRawPredict\") || request.url_path.endsWith(\"rawPredict\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\",\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"streamGenerateContent\") || request.url_path.endsWith(\"generateContent\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":{\"code\":503,\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"status\":\"UNAVAILABLE\",\"details\":[{\"@type\":\"type.googleapis.com/google.rpc.ErrorInfo\",\"reason\":\"upstream_error\",\"domain\":\"tokenclock\"}]}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/interactions\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":{\"code\":\"upstream_error\",\"message\":\"upstream_error: the backend reset the connection before it had answered\"}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/api/chat\") || request.url_path.endsWith(\"/api/generate\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/generate_stream\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":\"upstream_error: the backend reset the connection before it had answered\",\"error_type\":\"overloaded\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/v2/chat\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/converse\") || request.url_path.endsWith(\"/converse-stream\") || request.url_path.endsWith(\"/invoke\") || request.url_path.endsWith(\"/invoke-with-response-stream\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"__type\":\"ServiceUnavailableException\",\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"reason\":\"upstream_error\"}"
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
              value: "%REQ(x-tokenclock-backend)%"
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
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config"
      path: http_filters/0
      value:
        # The session filter writes the replica's address into responses, after a route's
        # `response_headers_to_remove` has run. This takes it out again.
        name: envoy.filters.http.header_mutation
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
          mutations:
            response_mutations:
            - remove: x-tokenclock-replica
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: llm/tokenclock/http
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.name == 'envoy.filters.http.router')]"
      value:
        # Sends a request to the replica that the filter names, so it must come after the filter. If
        # that replica is gone or unhealthy, the load balancer picks another.
        name: envoy.filters.http.stateful_session
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.stateful_session.v3.StatefulSession
          session_state:
            name: envoy.http.stateful_session.header
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.http.stateful_session.header.v3.HeaderBasedSessionState
              name: x-tokenclock-replica
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # One large read on top of what the filter holds must not end in a 413 or a 500.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: request_body_buffer_limit
      value: 69206016
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # Only Envoy needs this header.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: request_headers_to_remove
      value: [x-tokenclock-replica]
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      # Skip the route of a Service with no ready pod, so that its calls fail as the backend's.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.direct_response.status == 503 && @.match.headers[0].name == 'x-tokenclock-backend')]"
      path: match/runtime_fraction
      value:
        default_value:
          numerator: 0
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: llm/tokenclock/http
    operation:
      op: replace
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock.unknown/rule/0/match/0/*')]"
      value:
        # After a reload the filter may name a backend that is not here. No other may answer in its
        # name, so the attempt fails, and the filter goes on to the next.
        match:
          prefix: /
          headers:
          - name: x-tokenclock-backend
            present_match: true
        route:
          cluster: tokenclock_unknown_backend
          timeout: 0s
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
    tokenclock-layout: held-84bbc4da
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
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.typed_config.config.name == 'tokenclock')].typed_config.config"
      path: allow_on_headers_stop_iteration
      value: true
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: tcp-80
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config"
      path: local_reply_config
      value:
        # When a backend resets while its headers are held, Envoy's own reply bypasses the filter.
        # These say what the filter would have said.
        mappers:
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/v1/messages\") || request.url_path.endsWith(\"streamRawPredict\") || request.url_path.endsWith(\"rawPredict\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\",\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"streamGenerateContent\") || request.url_path.endsWith(\"generateContent\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":{\"code\":503,\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"status\":\"UNAVAILABLE\",\"details\":[{\"@type\":\"type.googleapis.com/google.rpc.ErrorInfo\",\"reason\":\"upstream_error\",\"domain\":\"tokenclock\"}]}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/interactions\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":{\"code\":\"upstream_error\",\"message\":\"upstream_error: the backend reset the connection before it had answered\"}}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/api/chat\") || request.url_path.endsWith(\"/api/generate\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/generate_stream\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"error\":\"upstream_error: the backend reset the connection before it had answered\",\"error_type\":\"overloaded\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/v2/chat\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"code\":\"upstream_error\"}"
        - filter:
            extension_filter:
              name: envoy.access_loggers.extension_filters.cel
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                expression: "response.code_details.startsWith('upstream_reset_after_response_started') && (request.url_path.endsWith(\"/converse\") || request.url_path.endsWith(\"/converse-stream\") || request.url_path.endsWith(\"/invoke\") || request.url_path.endsWith(\"/invoke-with-response-stream\"))"
          status_code: 503
          headers_to_add:
          - header:
              key: x-tokenclock-reason
              value: upstream_error
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          - header:
              key: x-tokenclock-backend
              value: "%REQ(x-tokenclock-backend)%"
            append_action: OVERWRITE_IF_EXISTS_OR_ADD
          body_format_override:
            content_type: application/json
            text_format_source:
              inline_string: "{\"__type\":\"ServiceUnavailableException\",\"message\":\"upstream_error: the backend reset the connection before it had answered\",\"reason\":\"upstream_error\"}"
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
              value: "%REQ(x-tokenclock-backend)%"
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
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: tcp-80
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config"
      path: http_filters/0
      value:
        # The session filter writes the replica's address into responses, after a route's
        # `response_headers_to_remove` has run. This takes it out again.
        name: envoy.filters.http.header_mutation
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
          mutations:
            response_mutations:
            - remove: x-tokenclock-replica
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: tcp-80
    operation:
      op: add
      jsonPath: "$.default_filter_chain.filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config.http_filters[?(@.name == 'envoy.filters.http.router')]"
      value:
        # Sends a request to the replica that the filter names, so it must come after the filter. If
        # that replica is gone or unhealthy, the load balancer picks another.
        name: envoy.filters.http.stateful_session
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.stateful_session.v3.StatefulSession
          session_state:
            name: envoy.http.stateful_session.header
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.http.stateful_session.header.v3.HeaderBasedSessionState
              name: x-tokenclock-replica
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # One large read on top of what the filter holds must not end in a 413 or a 500.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: request_body_buffer_limit
      value: 69206016
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # Only Envoy needs this header.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')]"
      path: request_headers_to_remove
      value: [x-tokenclock-replica]
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      # Skip the route of a Service with no ready pod, so that its calls fail as the backend's.
      op: add
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.direct_response.status == 503 && @.match.headers[0].name == 'x-tokenclock-backend')]"
      path: match/runtime_fraction
      value:
        default_value:
          numerator: 0
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: http-80
    operation:
      op: replace
      jsonPath: "$.virtual_hosts[?(@.domains[0] == '*')].routes[?(@.name == 'httproute/llm/tokenclock.unknown/rule/0/match/0/*')]"
      value:
        # After a reload the filter may name a backend that is not here. No other may answer in its
        # name, so the attempt fails, and the filter goes on to the next.
        match:
          prefix: /
          headers:
          - name: x-tokenclock-backend
            present_match: true
        route:
          cluster: tokenclock_unknown_backend
          timeout: 0s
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
    tokenclock-layout: held-84bbc4da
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
    tokenclock-layout: held-84bbc4da
spec:
  targetRefs:
  - group: gateway.networking.k8s.io
    kind: Gateway
    name: tokenclock
  connection:
    bufferLimit: "33792Ki"
  http2:
    # Over HTTP/2 the stream window is the buffer limit.
    initialStreamWindowSize: "33792Ki"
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
      remove: [x-tokenclock-backend, x-tokenclock-call, x-tokenclock-start, x-envoy-attempt-count, x-tokenclock-replica]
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
    tokenclock-layout: held-84bbc4da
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
# The filter names its choice in a header. The last rule also serves what it does not route.
# Timeouts are off: the filter has the deadlines.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenclock
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: held-84bbc4da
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
    timeouts:
      request: 0s
    filters:
    - type: URLRewrite
      urlRewrite:
        hostname: llm.example.com
    - type: ExtensionRef
      extensionRef:
        group: gateway.envoyproxy.io
        kind: HTTPRouteFilter
        name: tokenclock-hosted
    # Do not use credentialInjection here. It is bound to the rule that matched before the filter
    # chose, and would send that backend's key to this one.
    - type: RequestHeaderModifier
      requestHeaderModifier:
        set:
        - name: authorization
          value: "Bearer %ENVIRONMENT(HOSTED_API_KEY)%"
        remove: [api-key, cookie, forwarded, openai-organization, openai-project, x-api-key, x-envoy-external-address, x-forwarded-for, x-forwarded-host, x-goog-api-key, x-goog-user-project, x-real-ip, x-tokenclock-backend, x-tokenclock-budget, x-tokenclock-class]
  - matches:
    - path:
        type: PathPrefix
        value: /
      headers:
      - name: x-tokenclock-backend
        value: local
    - path:
        type: PathPrefix
        value: /
    backendRefs:
    - name: vllm
      namespace: models
      port: 8000
    timeouts:
      request: 0s
    filters:
    - type: URLRewrite
      urlRewrite:
        hostname: vllm.models.svc
---
# The URL that backend hosted gets.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: HTTPRouteFilter
metadata:
  name: tokenclock-hosted
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: held-84bbc4da
spec:
  urlRewrite:
    path:
      # Not ReplacePrefixMatch: Envoy Gateway would drop the slash at its end.
      type: ReplaceRegexMatch
      replaceRegexMatch:
        pattern: "^/"
        substitution: /openai/
---
# While a change is under way, the filter may name a backend that has no rule yet. No other may
# answer in its name.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenclock.unknown
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: held-84bbc4da
spec:
  parentRefs:
  - name: tokenclock
  rules:
  - matches:
    - path:
        type: PathPrefix
        value: /
      headers:
      - type: RegularExpression
        name: x-tokenclock-backend
        value: ".+"
    filters:
    - type: ExtensionRef
      extensionRef:
        group: gateway.envoyproxy.io
        kind: HTTPRouteFilter
        name: tokenclock.unknown
---
# What such a call gets.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: HTTPRouteFilter
metadata:
  name: tokenclock.unknown
  namespace: llm
  labels:
    tokenclock-gateway: tokenclock
    tokenclock-namespace: llm
    tokenclock-layout: held-84bbc4da
spec:
  directResponse:
    statusCode: 503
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
    tokenclock-layout: held-84bbc4da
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
    tokenclock-layout: held-84bbc4da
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
    tokenclock-layout: held-84bbc4da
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
    tokenclock-layout: held-84bbc4da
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
    tokenclock-layout: held-84bbc4da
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
        container:
          # The Secret goes into the namespace of the proxy's pods, usually envoy-gateway-system.
          env:
          - name: HOSTED_API_KEY
            valueFrom:
              secretKeyRef:
                name: tokenclock-keys
                key: HOSTED_API_KEY
  # Open calls get their `total` when the filter's settings change or a pod ends. By default they
  # get 60 s. The pods' grace period follows this.
  shutdown:
    drainTimeout: 310s
  # The filter logs each change of a backend's state at this level.
  logging:
    level:
      default: warn
      wasm: info
  # Otherwise requests take slots before they are authorized, and a compressor hides events.
  filterOrder:
  - name: envoy.filters.http.rbac
    before: envoy.filters.http.wasm
  - name: envoy.filters.http.local_ratelimit
    before: envoy.filters.http.wasm
  - name: envoy.filters.http.ratelimit
    before: envoy.filters.http.wasm
  - name: envoy.filters.http.compressor
    before: envoy.filters.http.wasm
  telemetry:
    accessLog:
      settings:
      # One line of JSON for each attempt; `tokenclock report` reads them.
      - format:
          type: Text
          text: "%FILTER_STATE(wasm.tokenclock:PLAIN)%\n"
        sinks:
        - type: File
          file:
            path: /dev/stdout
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
