"""Each module here times one part of graft alone. Its `measure` returns one row of figures."""
