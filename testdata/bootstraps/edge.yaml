# An edge proxy: TLS and plain text on one port, small buffers, short timeouts, and anchors.
# Its LLM route rewrites the path and adds a key, and /paid/ leads to a provider with another key.
!ignore shared:
- &manager
  "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
  stat_prefix: edge
  use_remote_address: yes
  stream_idle_timeout: 3s
  max_request_headers_kb: 128
  common_http_protocol_options: {max_stream_duration: 20s}
  http2_protocol_options: {initial_stream_window_size: 65536}
  forward_client_cert_details: ALWAYS_FORWARD_ONLY
  local_reply_config:
    mappers:
    - filter: {response_flag_filter: {flags: [UT]}}
      body: {inline_string: too slow}
  access_log:
  - name: stdout
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
      log_format:
        json_format: {path: "%REQ(X-ENVOY-ORIGINAL-PATH?:PATH)%", code: "%RESPONSE_CODE%", route: "%ROUTE_NAME%"}
  http_filters:
  - name: audit
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
      mutations:
        request_mutations: [{append: {header: {key: x-audited, value: listener}}}]
  - name: envoy.filters.http.router
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
      suppress_envoy_headers: on
  route_config:
    virtual_hosts:
    - name: docs
      domains: [docs.example]
      routes:
      - {name: moved, match: {prefix: /}, redirect: {host_redirect: www.example}}
    - name: api
      domains: ["*"]
      retry_policy: {retry_on: "5xx,connect-failure", num_retries: 1, per_try_timeout: 5s}
      routes:
      - {name: health, match: {path: /healthz}, direct_response: {status: 200, body: {inline_string: ok}}}
      - name: llm
        match: {prefix: /llm/}
        route: {cluster: gpus, prefix_rewrite: /v1/, host_rewrite_literal: gpus.internal}
        request_headers_to_add:
        - {header: {key: authorization, value: Bearer gpu-key}, append_action: OVERWRITE_IF_EXISTS_OR_ADD}
        - {header: {key: x-api-version, value: 1.10}}
        response_headers_to_add: [{header: {key: x-served-by, value: edge}}]
        typed_per_filter_config:
          audit:
            "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutationPerRoute
            mutations:
              response_mutations: [{append: {header: {key: x-audited, value: route}}}]
      - name: paid
        match: {prefix: /paid/}
        route: {cluster: provider, prefix_rewrite: /v1/, host_rewrite_literal: provider.example, timeout: 4s}
        request_headers_to_add: [{header: {key: x-api-key, value: paid-key}}]
      - {name: hasty, match: {prefix: /slow}, route: {cluster: site, timeout: 0.2s}}
      - {name: site, match: {prefix: /}, route: {cluster: site}}
static_resources:
  listeners:
  - name: public
    address: {socket_address: {address: 127.0.0.1, port_value: 27011}}
    per_connection_buffer_limit_bytes: 32768
    listener_filters:
    - name: tls_inspector
      typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector}
    filter_chains:
    - name: tls
      filter_chain_match: {transport_protocol: tls}
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2, http/1.1]
            tls_certificates: [{certificate_chain: {filename: cert.pem}, private_key: {filename: key.pem}}]
      filters: [{name: http, typed_config: *manager}]
    default_filter_chain:
      name: plain
      filters: [{name: http, typed_config: *manager}]
  clusters:
  - name: site
    load_assignment: {cluster_name: site, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 27202}}}}]}]}
  - name: gpus
    load_assignment: {cluster_name: gpus, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 27203}}}}]}]}
  - name: provider
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {}}
    load_assignment: {cluster_name: provider, endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 27204}}}}]}]}
