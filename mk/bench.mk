# The benchmarks, and the peers that they compare with. docs/performance.md has the method.

LITELLM_VERSION := 1.114.1
VLLM_ROUTER_VERSION := 0.1.17
SMG_VERSION := 1.13.0
PEERS := $(CACHE)/peers-$(LITELLM_VERSION)-$(VLLM_ROUTER_VERSION)
SMG_HOME := $(CACHE)/smg-$(SMG_VERSION)
PEERS_PIP := $(PEERS)/bin/pip install --quiet --disable-pip-version-check
BENCH := LITELLM=$(PEERS)/bin/litellm VLLM_ROUTER=$(PEERS)/bin/vllm-router SMG=$(SMG_HOME)/bin/smg dist/tokenclock bench

LINT_TARGETS += $(TARGET_DIR)/floor.wasm

.PHONY: bench bench-released bench-floor bench-tail bench-rehearsal

bench: build $(TARGET_DIR)/floor.wasm $(PEERS)/installed ## Measure what the filter costs; ARGS="tokens idle" picks measures
	$(BENCH) cost --floor $(TARGET_DIR)/floor.wasm $(ARGS)

# released.mk is included after this file, so its variable is expanded only in the recipe.
bench-released: build released-wasm ## Compare the filter's cost with the last release's, side by side
	dist/tokenclock bench cost --against $(RELEASED_WASM) $(ARGS)

bench-floor: build $(TARGET_DIR)/floor.wasm ## Measure what Envoy alone charges for the filter's calls to it
	TOKENCLOCK_WASM=$(TARGET_DIR)/floor.wasm $(BENCH) cost tokens first-token prompt memory $(ARGS)

# The assembler also validates it.
$(TARGET_DIR)/floor.wasm: testbed/src/lab/bench/cost/floor.wat
	@mk/need.sh wasm-as binaryen
	@mkdir -p $(@D)
	wasm-as $< --output $@

bench-tail: build $(PEERS)/installed $(SMG_HOME)/installed ## Compare answers under faults with Envoy, LiteLLM and smg
	$(BENCH) tail $(ARGS)

bench-rehearsal: filter ## Play that workload on a simulated clock (CONTENDERS=file, TRACE=file, TIMELINES=folder)
	CONTENDERS=$(abspath $(CONTENDERS)) TRACE=$(abspath $(TRACE)) TIMELINES=$(abspath $(TIMELINES)) \
		cargo test --locked --release -p tokenclock --lib tail::rehearsal::figures -- --ignored --nocapture

$(SMG_HOME)/installed:
	python3 -m venv $(SMG_HOME)
	$(SMG_HOME)/bin/pip install --quiet --disable-pip-version-check smg==$(SMG_VERSION)
	touch $@

# LiteLLM gets its `proxy` extra less litellm-enterprise, which has a commercial licence and is not needed.
$(PEERS)/installed:
	@echo "Installing LiteLLM $(LITELLM_VERSION) and vllm-router $(VLLM_ROUTER_VERSION) from PyPI into $(PEERS)"
	@python3 -m venv $(PEERS) || { echo "This needs Python 3.10 or later with venv (Debian: python3-venv)." >&2; exit 1; }
	$(PEERS_PIP) litellm==$(LITELLM_VERSION) vllm-router==$(VLLM_ROUTER_VERSION)
	sed -nE "/litellm-enterprise/d; s/^Requires-Dist: (.*)( ;| and) extra == .proxy.$$/\1/p" \
		$(PEERS)/lib/*/site-packages/litellm-$(LITELLM_VERSION).dist-info/METADATA > $(PEERS)/proxy.txt
	$(PEERS_PIP) litellm==$(LITELLM_VERSION) --requirement $(PEERS)/proxy.txt
	touch $@

# A trace in the format of Mooncake's, which is at github.com/kvcache-ai/Mooncake under FAST25-release/traces.
TRACE_FILE ?= $(firstword $(wildcard ../shared/traces/*.jsonl))

.PHONY: test-trace
test-trace: filter ## Replay a trace on eight simulated GPUs, beside a router that knows their caches (TRACE_FILE)
	TRACE_FILE=$(abspath $(TRACE_FILE)) cargo test --locked --release -p tokenclock --lib a_real_trace -- --ignored --nocapture
