# yaml-language-server: $schema=../envoy/tokenclock.schema.json
# Agents with tools: long prompts, silent tool calls, and many calls for one task.
backends:
  a: { max_concurrent: 16 }
  b: { max_concurrent: 16 }
routing:
  prefer: [a]
  fallback: [b]
  # Each step extends the last prompt, so a move costs a whole prefill. Put up with more jitter.
  max_observed_cv: 1.5
deadlines:
  queue: 10s
  first_token: 10s
  first_token_per_1k_input: 500ms
  stall: 15s
  tool_call_stall: 2m # Some servers send nothing until a tool call's arguments are complete.
  total: 10m # An agent shortens this with x-tokenclock-budget as its task runs out of time.
retry: { max_attempts: 3, same_backend_first: true }
admission:
  tenant_header: x-tenant # Set it behind your authentication, or clients pick their own.
  max_per_tenant: 4 # One agent in a loop cannot take every slot.
max_output_tokens: 8192
