"""Gated DeltaNet, KDA, Mamba-2 and convolution layers keep a state in place of a KV cache.

A request has one state, whatever the size of its tree. The forward pass only reads it, and records
each node's inputs. The commit then replays the accepted path into it. A request with no tree goes
to vLLM's kernels, except in a graph that serves any batch, since those need its rows on the host.
"""
