"""Ordinary attention layers run trees with a mask, which limits each node to its ancestors."""
