name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build the last release from the history.
          fetch-depth: 0
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus shellcheck skopeo
      - run: bash .ci/run

  package:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    strategy:
      matrix:
        # The binary runs where glibc is at least as new as its builder's. One job packages the
        # filter, which is the same for every platform.
        include:
          - { os: ubuntu-22.04, target: dist }
          - { os: ubuntu-22.04-arm, target: dist-binary }
          - { os: macos-15, target: dist-binary }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'macOS'
        run: brew install binaryen
      - run: make ${{ matrix.target }}
      - name: The tag names this version
        run: test "$(dist/tokenclock --version)" = "tokenclock ${GITHUB_REF_NAME#v}"
      - name: Keep the files that have a checksum
        run: mkdir release && for sum in dist/*.sha256; do cp "$sum" "${sum%.sha256}" release; done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: release

  release:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: release
          merge-multiple: true
      - name: Push the image
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy "oci-archive:release/tokenclock-$version.oci.tar" "docker://ghcr.io/${GITHUB_REPOSITORY,,}:$version"
      - run: gh release create "$GITHUB_REF_NAME" release/* --repo "$GITHUB_REPOSITORY" --generate-notes
