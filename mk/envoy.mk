.PHONY: envoy-files

envoy-files: testbed ## Write envoy/*.yaml again from envoy/backends.yaml
	for setup in drop-in held two-hops relay; do \
		$(TOKENCLOCK) generate envoy envoy/backends.yaml --setup $$setup > envoy/$$setup.yaml; \
	done
