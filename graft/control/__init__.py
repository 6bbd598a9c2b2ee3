"""The control file, which changes the settings of a running server."""
