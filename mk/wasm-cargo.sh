#!/usr/bin/env bash
# Runs cargo with a toolchain that has the wasm target: the one in use, else that one after
# `rustup target add`, else conda-forge's.
set -euo pipefail

target=wasm32-unknown-unknown
conda_version=1.96.0
conda_rust=${CACHE:-.cache}/rust-$conda_version

has_target() {
    compgen -G "$(rustc --print target-libdir --target $target 2>/dev/null)/libcore-*.rlib" >/dev/null
}

add_with_rustup() {
    command -v rustup >/dev/null || return 1
    echo "Downloading Rust's $target target with rustup" >&2
    rustup target add $target >&2
}

add_with_micromamba() {
    command -v micromamba >/dev/null || return 1
    echo "Downloading Rust $conda_version with its $target target from conda-forge into $conda_rust" >&2
    micromamba create --yes --quiet --prefix "$conda_rust" --channel conda-forge \
        "rust=$conda_version" "rust-std-$target=$conda_version" >&2
}

if ! has_target; then
    if [[ -x $conda_rust/bin/cargo ]] || { ! add_with_rustup && add_with_micromamba; }; then
        PATH=$conda_rust/bin:$PATH
    fi
    if ! has_target; then
        echo "error: the filter needs Rust with the $target target." >&2
        echo "Install rustup (https://rustup.rs) and run: rustup target add $target" >&2
        exit 1
    fi
fi
exec cargo "$@"
