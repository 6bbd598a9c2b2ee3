"""What a drafter's own kernels need, to rank candidates as the tree does."""

from ..build.shortlist import add_noise
from ..build.smallest import smallest
from ..layers.attention.splits import processors_of
from ..layers.sparse.paths import select_on_paths
from ..noise import Noise
from ..trees import Choices, Trees

__all__ = ["Choices", "Noise", "Trees", "add_noise", "processors_of", "select_on_paths", "smallest"]
