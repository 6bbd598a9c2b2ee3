"""One script per seam. Each defines PATCH, which inserts a call into `graft.hooks`."""
