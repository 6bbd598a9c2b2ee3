"""The formats of the control, status and trial files, which client and engine share."""
