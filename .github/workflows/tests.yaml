name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint check-lock test, test-cards, test-image]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for vLLM's 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.targets }}
