# What a release holds.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
CI_TARGETS += test-image

.PHONY: dist dist-filter dist-binary test-image

dist: dist-filter dist-binary ## Package the module, its OCI image and the binary in dist/

dist-filter: wasm
	mk/package.sh filter $(VERSION)

dist-binary: build
	mk/package.sh binary $(VERSION)

# Reads the image as a registry client does, and finds the module where Istio looks for it.
test-image: dist-filter
	@mk/need.sh skopeo
	@copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	image=oci-archive:dist/tokenclock-$(VERSION).oci.tar; \
	skopeo --insecure-policy copy --quiet $$image dir:$$copy; \
	layer=$$(skopeo inspect --format '{{index .Layers 0}}' $$image); \
	tar -xzOf $$copy/$${layer#sha256:} plugin.wasm | cmp - dist/tokenclock.wasm; \
	echo "skopeo reads the image, and its plugin.wasm is dist/tokenclock.wasm"
