# The end-to-end tests on each pinned Envoy.

ENVOY_VERSIONS := $(shell cut -d- -f2 testbed/src/envoy/wheels.txt | uniq)

.PHONY: test-matrix

test-matrix: ## Run the end-to-end tests on Envoy 1.36 to 1.40
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(ENVOY_VERSIONS:%=test-envoy-%)

test-envoy-%: filter
	ENVOY= ENVOY_VERSION=$* cargo test --locked --workspace --test e2e $(TEST_THREADS)
