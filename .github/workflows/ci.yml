name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian packages Chromium itself, which the report's tests drive. Ubuntu has only a snap.
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1" # torch's CUDA wheels would not fit on the runner's disk twice.
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
