"""A drafter's own kernels need these, to rank candidates as the tree does."""

from ..candidates.choices import Choices, list_of
from ..candidates.shortlist import add_noise
from ..candidates.smallest import smallest
from ..layers.attention.splits import num_sms_of
from ..layers.rows import TreeRows
from ..layers.sparse import select_on_paths
from ..noise import Noise
from ..trees import Trees

__all__ = [
    "Choices",
    "Noise",
    "TreeRows",
    "Trees",
    "add_noise",
    "list_of",
    "num_sms_of",
    "select_on_paths",
    "smallest",
]
