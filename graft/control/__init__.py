"""The formats of the control file and the status file, which client and engine share."""
