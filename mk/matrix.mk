# The end-to-end tests on each pinned Envoy.

ENVOY_VERSIONS := $(shell cut -d- -f2 testbed/src/envoy/wheels.txt | uniq)

.PHONY: test-matrix

test-matrix: ## Run the end-to-end tests on Envoy 1.36 to 1.40, with two hops and with the relay
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(ENVOY_VERSIONS:%=test-envoy-%) $(ENVOY_VERSIONS:%=test-relay-%)

# TESTS="pools:: relay::" runs only the tests whose names have one of these.
test-envoy-%: filter
	ENVOY= ENVOY_VERSION=$* cargo test --locked --workspace --test e2e $(TEST_THREADS) $(TESTS)

# These modules choose their own set-ups, so `test-envoy-%` has run them as they would run here.
OWN_SETUPS := check demo differential install mesh

test-relay-%: filter
	E2E_SETUP=relay ENVOY= ENVOY_VERSION=$* cargo test --locked --workspace --test e2e $(TEST_THREADS) $(TESTS) $(OWN_SETUPS:%=--skip %::)
