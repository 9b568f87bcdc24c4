# What the last release promised: its Rust interface, and an upgrade with streams open.

RELEASE := a675b573336dd6e10e9a7c74ad1929e39b07309f
# The release's files, from git's history, and its module. Depend on them to have them made.
RELEASED_TREE := $(CACHE)/released-$(RELEASE)
RELEASED_WASM := $(RELEASED_TREE).wasm

CI_TARGETS += test-upgrade

.PHONY: released-wasm test-released test-upgrade

$(RELEASED_TREE):
	mk/released.sh unpack $(RELEASE) $@

# Today's module comes first, so that the dependencies which the two share are compiled once.
$(RELEASED_WASM): | $(RELEASED_TREE) filter
	mk/released.sh module $(RELEASED_TREE) $(TARGET_DIR) $@

released-wasm: $(RELEASED_WASM) ## Build the last release's module from git's history
	@echo $<

# With the features and the target folder of `make lint`, so that the dependencies are checked once.
test-released: filter | $(RELEASED_TREE) ## Compile the last release's tests and public paths against today's crates
	mk/released.sh workspace $(RELEASED_TREE) $(TARGET_DIR)/released
	cargo check --locked --manifest-path $(TARGET_DIR)/released/Cargo.toml --target-dir $(TARGET_DIR) \
		--workspace --test 'released_*'

test-upgrade: filter $(RELEASED_WASM) ## Upgrade from the last release and roll back, with streams open
	RELEASED_WASM=$(abspath $(RELEASED_WASM)) cargo test --locked --workspace --test e2e from_release:: -- --ignored
