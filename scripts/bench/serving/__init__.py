"""This package loads real servers over HTTP. It uses only their public flags and routes."""
