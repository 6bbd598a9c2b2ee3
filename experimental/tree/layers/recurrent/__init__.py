"""Trees on layers that keep a state in place of a KV cache: Gated DeltaNet, Mamba-2, convolutions.

A request has one state, whatever the size of its tree. The forward pass only reads it, and records
each node's inputs. The commit then replays the accepted path into it.
"""
