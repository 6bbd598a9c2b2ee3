"""Gated DeltaNet, Mamba-2 and short convolution layers run trees on one state for each request."""
