"""In tree attention, a mask limits each node to the context, its ancestors and itself.

backend.py defines what a backend is. cache.py moves the accepted path's KV into place afterwards.
"""
