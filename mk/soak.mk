SOAK_TIME ?= 10m

.PHONY: soak
soak: filter ## Run ten minutes of mixed faults and reloads (SOAK_TIME=10m), and 50,000 calls
	SOAK_TIME=$(SOAK_TIME) cargo test --locked --workspace --test e2e -- --ignored --nocapture soak:: volume::
