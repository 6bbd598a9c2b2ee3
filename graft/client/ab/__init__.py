"""`graft ab` and `graft tune` compare configurations in paired rounds."""
