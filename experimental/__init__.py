"""Each experiment has a folder here. The image holds none until an overlay mounts it."""
