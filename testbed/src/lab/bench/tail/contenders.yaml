# The proxies that `tokenclock bench tail` compares. The first is held to the targets, against those
# marked `peer`.

# Each system as it comes, told only of the replicas and the fallback.
- name: tokenclock, defaults
  proxy:
    kind: tokenclock
    config:
      routing: { prefer: [a], fallback: [b] }
      retry: { max_attempts: 3 } # As `generate` writes it.

# Without the route timeout of 15 s, which would cut healthy answers.
- name: Envoy, defaults
  proxy: { kind: envoy, route: {}, cluster: {} }

- name: LiteLLM, defaults
  proxy:
    kind: litellm
    preferred: {}
    fallback: {}
    router: { fallbacks: [{ mock: [fallback] }] }

- name: smg, defaults
  proxy: { kind: smg, flags: "" }
