name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, demo]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade test builds the releases from the history.
          fetch-depth: 0
      - name: Install the Rust that Cargo.toml asks for
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      # The node and apt need root, which has neither this user's PATH nor its toolchain.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" make ${{ matrix.target }}
      - if: failure()
        run: sudo chown -R "$USER" .
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: node-logs-${{ matrix.target }}
          path: target/node-logs
          if-no-files-found: ignore
