"""With `--nodes auto`, the scheduler asks `Sizer` how large each step's new trees are to be."""

from graft.settings import CHAIN, Settings

from ..batch import Plan, StepResult
from ..shape import Shape
from .budget import Budget
from .costs import Graphs
from .profile import Profile
from .regimes import Regimes

_ROOM = 4  # times the mean rows, that one request's tree may take


def room_for(mean_nodes: int) -> int:
    """One tree has at most this many nodes, where trees share their rows."""
    return _ROOM * (mean_nodes + 1) - 1


class Sizer:
    def __init__(self, shape: Shape, graphs: Graphs, max_num_tokens: int) -> None:
        self.shape, self.graphs, self.max_num_tokens = shape, graphs, max_num_tokens
        self.can_share_rows = False  # until the worker says so
        self.start_from(Profile.untimed(shape.depth > 0))

    def start_from(self, profile: Profile) -> None:
        max_rows = min(self.graphs.decode or self.max_num_tokens, self.max_num_tokens)
        self.regimes = Regimes(lambda: Budget(self.shape.sizes, self.graphs, profile, max_rows))

    def choose(self, num_reqs: int, settings: Settings) -> tuple[int, int | None]:
        """Each tree gets a number of nodes, and a mean if the trees are to share their rows."""
        if isinstance(settings.nodes, int):
            return settings.nodes, None
        assert settings.max_nodes is not None
        if settings.nodes == CHAIN:
            return min(self.shape.chain_nodes, settings.max_nodes), None
        nodes = self.regimes.budget.choose(num_reqs, settings.max_nodes)
        # vLLM's scheduler counts all the room as used, so half of a step is left for prefills.
        room = min(settings.max_nodes, room_for(nodes), self.max_num_tokens // (2 * num_reqs) - 1)
        is_shared = self.can_share_rows and num_reqs > 1 and 0 < nodes < room
        return (room, nodes) if is_shared else (nodes, None)

    def see_result(self, plan: Plan, result: StepResult) -> None:
        assert result.by_node
        self.can_share_rows = result.can_share_rows
        self.regimes.count(plan.regime, *result.by_node)
