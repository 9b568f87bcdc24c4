SOAK_TIME ?= 10m

.PHONY: soak differential

soak: filter ## Run ten minutes of mixed faults and reloads on two hops and ten on the relay (SOAK_TIME=10m), 50,000 calls, 1,000 replicas that come and go, and `differential`
	SOAK_TIME=$(SOAK_TIME) CASES=$(CASES) SEED=$(SEED) cargo test --locked --workspace --test e2e -- --ignored --nocapture soak:: volume:: differential::

differential: filter ## Compare each set-up with plain Envoy on generated cases (CASES=5000, from a random SEED)
	CASES=$(CASES) SEED=$(SEED) cargo test --locked --workspace --test e2e -- --ignored --nocapture differential::
