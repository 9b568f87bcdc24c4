#!/usr/bin/env bash
# package.sh filter|binary VERSION: packs what is built in dist/, each file with its sha256.
set -euo pipefail

what=$1
version=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sha256() {
    if command -v sha256sum >/dev/null; then sha256sum "$@"; else shasum -a 256 "$@"; fi
}

publish() {
    (cd dist && sha256 "$1" >"$1.sha256")
    echo "dist/$1"
}

# Archives the named files of $work, with nothing in the result that depends on who or when.
archive() {
    local owner=(--uid 0 --gid 0)
    if [[ $(tar --version) == *GNU* ]]; then owner=(--owner 0 --group 0 --sort name); fi
    chmod -R u=rwX,go=rX "$work"/*
    TZ=UTC find "$work" -exec touch -t 200001010000 {} +
    COPYFILE_DISABLE=1 tar -cf - --format ustar --numeric-owner "${owner[@]}" -C "$work" "$@"
}

# Stores standard input as a blob of the image, and prints the fields of its descriptor.
blob() {
    local digest size
    cat >"$work/blob"
    digest=$(sha256 <"$work/blob" | cut -d' ' -f1)
    size=$(wc -c <"$work/blob")
    mv "$work/blob" "$work/blobs/sha256/$digest"
    printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d' "$1" "$digest" $((size))
}

# An ordinary image whose one layer holds plugin.wasm: the form that Istio and Envoy Gateway pull.
image() {
    local unpacked layer config manifest
    mkdir -p "$work/blobs/sha256"
    cp dist/tokenclock.wasm "$work/plugin.wasm"
    archive plugin.wasm >"$work/layer.tar"
    unpacked=$(sha256 <"$work/layer.tar" | cut -d' ' -f1)
    layer=$(gzip -9n <"$work/layer.tar" | blob layer.v1.tar+gzip)
    config=$(blob config.v1+json <<JSON
{"architecture":"amd64","os":"linux","config":{},"rootfs":{"type":"layers","diff_ids":["sha256:$unpacked"]}}
JSON
    )
    manifest=$(blob manifest.v1+json <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{$config},"layers":[{$layer}],
"annotations":{"org.opencontainers.image.title":"tokenclock","org.opencontainers.image.version":"$version",
"org.opencontainers.image.licenses":"Apache-2.0"}}
JSON
    )
    cat >"$work/index.json" <<JSON
{"schemaVersion":2,"manifests":[{$manifest,"annotations":{"org.opencontainers.image.ref.name":"$version"}}]}
JSON
    echo '{"imageLayoutVersion":"1.0.0"}' >"$work/oci-layout"
    archive oci-layout index.json blobs
}

case $what in
filter)
    publish tokenclock.wasm
    image >"dist/tokenclock-$version.oci.tar"
    publish "tokenclock-$version.oci.tar"
    ;;
binary)
    name=tokenclock-$version-$(rustc --print host-tuple)
    mkdir "$work/$name"
    cp -R dist/tokenclock LICENSE README.md docs envoy examples "$work/$name"
    find "$work/$name" \( -name node_modules -o -name __pycache__ -o -name '.*_cache' \) -prune -exec rm -rf {} +
    archive "$name" | gzip -9n >"dist/$name.tar.gz"
    publish "$name.tar.gz"
    ;;
*)
    echo "error: expected filter or binary, not $what" >&2
    exit 2
    ;;
esac
