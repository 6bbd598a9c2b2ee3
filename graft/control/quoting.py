"""Keep the text that an error quotes apart from its cause."""

from graft.errors import GraftError


class QuotingError(GraftError):
    """The message quotes a file or a server, so only the operator may see it.

    `cause` quotes nothing, and stands for the message on /metrics and in reports.
    """

    def __init__(self, message: str, *, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of(error: GraftError) -> str:
    return error.cause if isinstance(error, QuotingError) else str(error)
