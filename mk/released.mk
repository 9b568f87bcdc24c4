# What the last release promised: its Rust interface, and an upgrade with streams open.

RELEASE := a675b573336dd6e10e9a7c74ad1929e39b07309f
# The release's files, from git's history, and its module. Depend on them to have them made.
RELEASED_TREE := $(CACHE)/released-$(RELEASE)
RELEASED_WASM := $(RELEASED_TREE).wasm

.PHONY: released-wasm

$(RELEASED_TREE):
	mk/released.sh unpack $(RELEASE) $@

# Today's module comes first, so that the dependencies which the two share are compiled once.
$(RELEASED_WASM): | $(RELEASED_TREE) filter
	mk/released.sh module $(RELEASED_TREE) $(TARGET_DIR) $@

released-wasm: $(RELEASED_WASM) ## Build the last release's module from git's history
	@echo $<
