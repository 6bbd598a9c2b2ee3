"""The harness compares graft with stock vLLM. docs/reference/benchmarks.md is its manual."""
