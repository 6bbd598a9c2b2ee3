"""One folder per experiment. The image holds none of them until an overlay mounts it."""
