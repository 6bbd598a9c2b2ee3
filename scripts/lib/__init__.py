"""The benchmarks and the tests share these modules."""
