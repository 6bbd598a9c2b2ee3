"""Plain attention: a mask shows each node its ancestors, and the path's KV is moved."""
