class GraftError(ValueError):
    """Something that was asked for cannot be done. The message gives the cause and the remedy."""
