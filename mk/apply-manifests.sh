#!/usr/bin/env bash
# apply-manifests.sh CRDS MANIFEST...: applies each manifest to a real kube-apiserver on loopback.
# No controller runs, so this shows what the API server admits, and nothing of what a mesh makes of it.
#
# CRDS is a folder of istio-VERSION.yaml and envoy-gateway-VERSION.yaml, each gzipped or not. The
# second kind must include the Gateway API's. Each file gets a server of its own.
set -euo pipefail
shopt -s nullglob

crds=$1
shift
manifests=("$@")
bundles=("$crds"/{istio,envoy-gateway}-*.yaml{,.gz})
if ((${#bundles[@]} == 0)); then
    echo "Skipped: $crds has no istio-VERSION.yaml or envoy-gateway-VERSION.yaml. Set CRDS to a folder that has."
    exit 0
fi

tools=${CACHE:-.cache}/tools/kubernetes
if [[ ! -x $tools/bin/kube-apiserver ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "error: this needs micromamba, to get kube-apiserver, kubectl and etcd from conda-forge." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
        kubernetes-server kubernetes-client etcd
fi

work=$(mktemp -d)
servers=()
token=$(openssl rand -hex 16)
openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
echo "$token,admin,admin,system:masters" >"$work/tokens.csv"

stop() {
    ((${#servers[@]} > 0)) || return 0
    kill -KILL "${servers[@]}" 2>/dev/null || true
    wait "${servers[@]}" 2>/dev/null || true
    servers=()
}
trap 'stop; rm -rf "$work"' EXIT

fail() {
    echo "error: $1" >&2
    exit 1
}

kubectl() {
    "$tools/bin/kubectl" --kubeconfig /dev/null --cache-dir "$state/kubectl" --server "https://127.0.0.1:$port" \
        --certificate-authority "$state/apiserver.crt" --token "$token" "$@"
}

start() {
    local clients peers
    state=$(mktemp -d "$work/XXXXXX")
    read -r port clients peers < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(server.getsockname()[1] for server in held))')
    clients=http://127.0.0.1:$clients peers=http://127.0.0.1:$peers
    "$tools/bin/etcd" --data-dir "$state/etcd" --unsafe-no-fsync \
        --listen-client-urls "$clients" --advertise-client-urls "$clients" --listen-peer-urls "$peers" \
        --initial-advertise-peer-urls "$peers" --initial-cluster "default=$peers" &>"$state/etcd.log" &
    servers+=($!)
    "$tools/bin/kube-apiserver" --etcd-servers "$clients" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
        --secure-port "$port" --endpoint-reconciler-type none --cert-dir "$state" \
        --token-auth-file "$work/tokens.csv" --service-cluster-ip-range 127.1.0.0/24 \
        --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
        --service-account-issuer https://localhost &>"$state/apiserver.log" &
    servers+=($!)
    for _ in {1..120}; do
        kubectl get --raw /readyz &>/dev/null && return
        sleep 1
    done
    tail -n 5 "$state"/*.log >&2
    fail "kube-apiserver did not get ready"
}

# The labelled resources on the server, as KIND.GROUP/NAME.
present() {
    kubectl get "$1,deployments,services" --all-namespaces --selector tokenclock-gateway --output name | sort
}

# Applies a manifest over the one before it, and then runs the command at its top. Only its own
# resources may be left.
apply() {
    local applied categories selector
    applied=$(kubectl apply --validate=strict --output name --filename "$1" | sort)
    read -r categories selector < <(sed -n "s/^#   kubectl delete \(.*\) -A -l '\(.*\)'$/\1 \2/p" "$1")
    kubectl delete "$categories" -A -l "$selector" >/dev/null
    diff <(echo "$applied") <(present "$categories") || fail "$1: these are not the resources on the server"
    echo "  $1: $(wc -l <<<"$applied") resources accepted, and no others left"
}

for bundle in "${bundles[@]}"; do
    name=$(basename "$bundle")
    mesh=${name%-[0-9]*}
    start
    echo "$name on $("$tools/bin/kube-apiserver" --version)"
    gzip --decompress --stdout --force "$bundle" | kubectl apply --server-side --filename - >/dev/null
    kubectl wait --for condition=established --timeout 120s crd --all >/dev/null
    sed -n 's/^  namespace: //p' "${manifests[@]}" | sort -u | while read -r namespace; do
        kubectl create namespace "$namespace" >/dev/null
    done
    for manifest in "${manifests[@]}"; do
        [[ $(basename "$manifest") == "$mesh"-* ]] || continue
        if grep -q '^kind: TrafficExtension' "$manifest" &&
            ! kubectl get crd trafficextensions.extensions.istio.io &>/dev/null; then
            echo "  $manifest: skipped, since this release has no TrafficExtension"
            continue
        fi
        apply "$manifest"
        last=$manifest
    done
    # A server that admits this would admit anything.
    refusal=$(sed 's/^spec:$/spec:\n  misspelt: true/' "$last" |
        kubectl apply --validate=strict --dry-run=server --filename - 2>&1) || true
    [[ $refusal == *'unknown field "spec.misspelt"'* ]] || fail "the server admits an unknown field"
    stop
done
