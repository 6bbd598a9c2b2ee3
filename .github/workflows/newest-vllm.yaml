# Fails once a newer vLLM is out, and shows its diffs under graft. See docs/reference/patching.md.
name: newest vLLM

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  anchors:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make check-newest
