# The core's tests on wasm32, and its fuzz targets.

LINT_TARGETS += lint-fuzz

.PHONY: wasm-test-runner test-wasm fuzz lint-fuzz

# The runner must have the version of the library.
BINDGEN_VERSION := $(shell sed -n '/^name = "wasm-bindgen"$$/{n;s/version = "\(.*\)"/\1/p;}' Cargo.lock)
WASM_TEST_RUNNER := $(CACHE)/wasm-bindgen-$(BINDGEN_VERSION)/bin/wasm-bindgen-test-runner
# Both tools run for moments and compile for minutes, so they are not optimised.
INSTALL_TOOL := CARGO_PROFILE_DEV_DEBUG=false cargo install --quiet --debug

$(WASM_TEST_RUNNER):
	@echo "Building wasm-bindgen-cli $(BINDGEN_VERSION) from crates.io into $(CACHE)"
	$(INSTALL_TOOL) wasm-bindgen-cli@$(BINDGEN_VERSION) --no-default-features --bin $(@F) --root $(@D)/..

wasm-test-runner: $(WASM_TEST_RUNNER)

test-wasm: wasm-test-runner ## Run the core's tests on wasm32, in Node.js
	@mk/need.sh node nodejs
	CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER=$(WASM_TEST_RUNNER) RUSTFLAGS="-C target-feature=+simd128" \
		$(WASM_CARGO) test --locked -p tokenclock-core --tests --target $(WASM_TARGET)

FUZZ_TARGETS ?= $(basename $(notdir $(wildcard filter/core/fuzz/fuzz_targets/*.rs)))
FUZZ_SECONDS ?= 600

fuzz: ## Fuzz each parser for ten minutes (FUZZ_TARGETS, FUZZ_SECONDS)
	@command -v cargo-fuzz >/dev/null || { \
		echo "Building cargo-fuzz from crates.io into $(CACHE)/tools"; \
		$(INSTALL_TOOL) --locked cargo-fuzz --root $(CACHE)/tools; }
	filter/core/fuzz/run.sh $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# Nothing is linked, so naming a libFuzzer spares compiling the real one.
lint-fuzz:
	cargo fmt --manifest-path filter/core/fuzz/Cargo.toml --check
	CUSTOM_LIBFUZZER_PATH=none/libnone.a cargo clippy --locked --manifest-path filter/core/fuzz/Cargo.toml \
		--target-dir $(TARGET_DIR) --all-targets -- -D warnings

.PHONY: record
record: ## After a deliberate change of policy, record again what the core decides
	RECORD=$(CURDIR)/filter/core/tests/policy/decisions.txt cargo test --locked -p tokenclock-core --test policy decisions
