# The providers' official clients, and the linters for the project's Python and JavaScript.

CI_TARGETS += test-sdks
LINT_TARGETS += lint-python lint-javascript

# A Python, and a node_modules, with the official clients. Depend on them to have them installed.
SDK_VENV := $(CACHE)/sdks
SDK_PYTHON := $(SDK_VENV)/bin/python
SDK_PYTHON_READY := $(SDK_VENV)/installed
SDK_NODE_READY := sdks/node_modules/.package-lock.json
# Files for `lint-python` to type-check against those clients.
SDK_PYTHON_FILES += sdks/clients.py sdks/estate.py sdks/messages.py

.PHONY: test-sdks lint-python lint-javascript

$(SDK_PYTHON_READY): sdks/requirements.txt
	@echo "Downloading the packages of $< from PyPI into $(SDK_VENV)"
	@python3 -m venv $(SDK_VENV) || { echo "This needs Python 3.10 or later with venv (Debian: python3-venv)." >&2; exit 1; }
	$(SDK_PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	@touch $@

$(SDK_NODE_READY): sdks/package-lock.json
	@command -v npm >/dev/null || { echo "This needs Node.js 20 or later, with npm." >&2; exit 1; }
	@echo "Downloading the packages of $< from the npm registry into sdks/node_modules"
	cd sdks && npm ci --no-audit --no-fund --ignore-scripts

test-sdks: filter $(SDK_PYTHON_READY) $(SDK_NODE_READY) ## Run the official clients through real Envoy
	SDK_PYTHON=$(SDK_PYTHON) cargo test --locked --workspace --test e2e sdks:: -- --ignored

lint-python: $(SDK_PYTHON_READY)
	$(SDK_VENV)/bin/ruff format --check $$(git ls-files '*.py')
	$(SDK_VENV)/bin/ruff check $$(git ls-files '*.py')
	$(SDK_VENV)/bin/mypy --strict $(SDK_PYTHON_FILES)

lint-javascript: $(SDK_NODE_READY)
	cd sdks && npx --no-install biome check . && npx --no-install tsc
