"""Trees in ordinary attention layers.

A mask limits each node to its ancestors. Afterwards the accepted path's KV is moved into place.
"""
