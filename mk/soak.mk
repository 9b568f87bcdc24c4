SOAK_TIME ?= 10m

.PHONY: soak
soak: filter ## Run ten minutes of mixed faults, disconnects and reloads on real Envoy (SOAK_TIME=10m)
	SOAK_TIME=$(SOAK_TIME) cargo test --locked --workspace --test e2e -- --ignored --nocapture soak::
