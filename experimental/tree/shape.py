"""A tree's builder and size, from the settings."""

from dataclasses import dataclass

from graft.errors import GraftError
from graft.settings import MAX_NODES, NODE_SIZES, Settings

DEFAULT_NODES = 63
DEFAULT_WIDTH = 4
_LOOKUP_DEPTH = 31  # that a path may reach by following the request's own text
_TUNED_CHOICES = 32


@dataclass(frozen=True)
class Shape:
    builder: str
    depth: int  # K: what the drafter drafts; 0 if there is none
    nodes: int  # N: the most that the target verifies, the root aside
    is_tuned: bool = False
    is_auto: bool = False

    @classmethod
    def of(cls, settings: Settings, depth: int) -> "Shape":
        is_auto = settings.nodes == "auto" or not (settings.nodes or settings.width)
        if settings.max_nodes and not is_auto:
            raise GraftError("--max-nodes limits --nodes auto. Leave it out, or give --nodes auto.")
        given = settings.nodes if isinstance(settings.nodes, int) else settings.max_nodes
        modes = (settings.scores != "drafter", is_auto)
        if settings.tree == "best-first":
            if settings.width:
                raise GraftError("--width shapes a star. Size a best-first tree with --nodes.")
            return cls("best-first", depth, given or DEFAULT_NODES, *modes)

        width = settings.width or DEFAULT_WIDTH
        nodes = given or depth * width
        if nodes > MAX_NODES:
            raise GraftError(
                f"A star of depth {depth} and width {width} has {nodes} nodes, and the limit is "
                f"{MAX_NODES}. Lower --depth or --width, or give --nodes."
            )
        if settings.width and nodes > depth * width:
            raise GraftError(
                f"A star of depth {depth} and width {width} cannot fill {nodes} nodes. Give only "
                "one of --width and --nodes."
            )
        return cls("star", min(depth, nodes), nodes, *modes)

    @property
    def is_calibrated(self) -> bool:
        """A star's shape is fixed, so tuned scores only reorder its choices."""
        return self.is_tuned and self.builder == "best-first"

    @property
    def max_depth(self) -> int:
        return min(self.nodes, max(self.depth, _LOOKUP_DEPTH)) if self.is_calibrated else self.depth

    @property
    def choices(self) -> int:
        """The most tokens that the builder can use from one list."""
        if self.builder == "star":
            return -(-self.nodes // self.depth)
        return _TUNED_CHOICES if self.is_tuned else self.nodes

    @property
    def sizes(self) -> list[int]:
        """The nodes that a step can have."""
        return [*(size for size in NODE_SIZES if self.is_auto and size < self.nodes), self.nodes]
