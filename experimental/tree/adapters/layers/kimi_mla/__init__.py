"""Kimi Linear and K3 have an MLA layer of their own, whose kernels also write the cache."""
