# Each target fetches what it needs. Topics add theirs in mk/*.mk.

SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c
.DEFAULT_GOAL := help

# Downloads and virtualenvs.
CACHE ?= $(CURDIR)/.cache
export CACHE
export PATH := $(PATH):$(CACHE)/tools/bin

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
WASM_TARGET := wasm32-unknown-unknown
# A cargo that has the wasm target.
WASM_CARGO := mk/wasm-cargo.sh

# The testbed carries this module. Name another in the environment, and none is built.
ifeq ($(TOKENCLOCK_WASM),)
export TOKENCLOCK_WASM := $(CURDIR)/dist/tokenclock.wasm
filter: wasm
endif

# The end-to-end tests mostly sleep, and bound their own concurrency.
TEST_THREADS := -- --test-threads 16

LINT_TARGETS := lint-rust lint-shell
# The checks that need other tools. .ci/run calls them as `ci-extras`.
CI_TARGETS :=
include $(sort $(wildcard mk/*.mk))

.PHONY: help wasm filter build testbed demo test lint lint-rust lint-shell ci-extras

help:
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /|/' | awk -F'|' '{ printf "  %-14s %s\n", $$1, $$2 }'

# The linker otherwise pads each call and address to five bytes.
wasm: ## Build dist/tokenclock.wasm
	RUSTFLAGS="-C target-feature=+simd128" $(WASM_CARGO) rustc --locked -p tokenclock-wasm --target $(WASM_TARGET) --profile filter \
		-- -C link-arg=--compress-relocations
	@$(MAKE) --no-print-directory --silent dist/tokenclock.wasm

# wasm-opt takes a twentieth off its size; the features are named since the stripped module lists none.
# tokenclock-pgo then lays the code out for healthy calls.
dist/tokenclock.wasm: $(TARGET_DIR)/$(WASM_TARGET)/filter/tokenclock_wasm.wasm $(shell find filter/pgo testdata/dialects -type f)
	mk/need.sh wasm-opt binaryen
	mkdir -p dist
	wasm-opt -Oz --reorder-functions --enable-simd --enable-bulk-memory --enable-sign-ext --enable-nontrapping-float-to-int \
		$< --output $(<D)/small.wasm
	cargo run --locked -p tokenclock-pgo -- $(<D)/small.wasm $@

# For targets that build or run the testbed.
filter:

build: filter ## Build dist/tokenclock.wasm and the optimised binary dist/tokenclock
	cargo build --locked --release -p tokenclock
	@mkdir -p dist
	install -m 755 $(TARGET_DIR)/release/tokenclock dist/tokenclock

# $(TOKENCLOCK), unoptimised. Selecting a test as well gives the features that `make test` builds
# with, so that the two share their dependencies.
TOKENCLOCK := $(TARGET_DIR)/debug/tokenclock
testbed: filter
	cargo build --locked --workspace --bin tokenclock --test e2e

demo: filter ## Show what clients get with and without the filter, on real Envoy
	cargo run --locked -p tokenclock -- demo

test: filter ## Run the unit tests, and the end-to-end tests on real Envoy
	cargo test --locked --workspace --no-fail-fast $(TEST_THREADS)

lint: $(LINT_TARGETS) ## Check formatting and run every linter

lint-rust: filter
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(WASM_CARGO) clippy --locked -p tokenclock-core -p tokenclock-wasm --target $(WASM_TARGET) -- -D warnings

lint-shell:
	@mk/need.sh shellcheck
	shellcheck .ci/run $$(git ls-files '*.sh')

ci-extras: $(CI_TARGETS)
