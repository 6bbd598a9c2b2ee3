class GraftError(ValueError):
    """Something that was asked for cannot be done. The message gives the cause and the remedy."""


def refuse_any(conditions: dict[str, object], message: str) -> None:
    """Raise the message, with the names of the conditions that hold in place of its {}."""
    if found := [name for name, holds in conditions.items() if holds]:
        raise GraftError(message.format("; ".join(found)))
