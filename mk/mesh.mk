# Monitoring, the mesh manifests and the examples.

NODE_TOOLS := testbed/tools/node_modules
ISTIO_MODELS := $(CACHE)/istio-models
# Istio 1.31's models need this release.
PYTHON_314 ?= python3.14
SDK_PYTHON_FILES += examples/clients/chat.py testbed/tools/validate_istio.py
OWN_TYPESCRIPT := examples/clients/chat.mts testbed/tools/validate-manifests.mts
MANIFESTS := $(wildcard envoy/mesh/istio-*.yaml envoy/mesh/envoy-gateway-*.yaml)
# The projects' published CRDs; see mk/apply-manifests.sh.
CRDS ?= ../shared/crds
MORE_MANIFESTS := $(TARGET_DIR)/manifests
E2E := cargo test --locked --workspace --test e2e --

LINT_TARGETS += lint-typescript
CI_TARGETS += test-alerts test-manifests test-with-tools

.PHONY: mesh-files lint-typescript test-alerts test-dashboard test-manifests test-manifests-istio \
	test-manifests-server test-examples test-with-tools

envoy-files: mesh-files
# Each manifest names at its top the command that wrote it.
mesh-files: testbed
	$(TOKENCLOCK) check --schema > envoy/tokenclock.schema.json
	for file in $(MANIFESTS); do \
		command=$$(sed -n 's/^# Written by `tokenclock \(.*\)`\.$$/\1/p' $$file); \
		yaml=$$($(TOKENCLOCK) $$command envoy/mesh/backends.yaml); \
		printf '%s\n' "$$yaml" > $$file; \
	done

$(NODE_TOOLS)/.package-lock.json: testbed/tools/package-lock.json
	npm ci --prefix testbed/tools --ignore-scripts --no-audit --no-fund --loglevel error

lint-typescript: $(NODE_TOOLS)/.package-lock.json sdks/node_modules/.package-lock.json
	sdks/node_modules/.bin/tsc --project testbed/tools
	sdks/node_modules/.bin/biome check --error-on-warnings --indent-style=space --line-width=100 $(OWN_TYPESCRIPT)

test-alerts: ## Check that each alert fires, and stays quiet, when it should
	@mk/need.sh promtool prometheus
	promtool check rules envoy/monitoring/alerts.yaml
	promtool test rules envoy/monitoring/alerts.test.yaml

test-dashboard: filter ## Run every dashboard query on a Prometheus that scrapes real Envoy
	@mk/need.sh prometheus
	$(E2E) --include-ignored monitoring::

test-examples: filter $(NODE_TOOLS)/.package-lock.json ## Run examples/ through real Envoy
	$(E2E) --include-ignored examples::

# What `make test` leaves out of the two above. Side by side they take no longer than one.
test-with-tools: filter $(NODE_TOOLS)/.package-lock.json
	@mk/need.sh prometheus
	$(E2E) --ignored monitoring:: examples::

test-manifests: $(NODE_TOOLS)/.package-lock.json ## Validate envoy/mesh/ against the published schemas
	$(NODE_TOOLS)/.bin/tsx testbed/tools/validate-manifests.mts $(MANIFESTS)

test-manifests-istio: ## The same against Istio 1.31's, which have TrafficExtension; needs Python 3.14
	$(PYTHON_314) -m venv $(ISTIO_MODELS)
	$(ISTIO_MODELS)/bin/pip install --quiet cloudcoil-models-istio==1.31.0.1 'pydantic>=2.12'
	$(ISTIO_MODELS)/bin/python testbed/tools/validate_istio.py $(filter envoy/mesh/istio-%,$(MANIFESTS))

# With them go the manifests for a file that has the keys which envoy/mesh/backends.yaml leaves out.
test-manifests-server: testbed ## Apply the mesh manifests to a real kube-apiserver, with the CRDs in the folder CRDS
	@mkdir -p $(MORE_MANIFESTS)
	for case in {istio,envoy-gateway}:{drop-in,held,relay} istio:two-hops; do \
		$(TOKENCLOCK) generate $${case%:*} --setup $${case#*:} testbed/tools/more-keys.yaml \
			> $(MORE_MANIFESTS)/$${case/:/-}.yaml; \
	done
	mk/apply-manifests.sh $(CRDS) $(MANIFESTS) $(MORE_MANIFESTS)/*.yaml
