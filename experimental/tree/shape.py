"""A tree's builder and size, from the settings."""

from dataclasses import dataclass

from graft.errors import GraftError
from graft.settings import MAX_NODES, Settings

DEFAULT_NODES = 63
DEFAULT_WIDTH = 4


@dataclass(frozen=True)
class Shape:
    builder: str
    depth: int  # K: what the drafter drafts
    nodes: int  # N: what the target verifies, the root aside

    @classmethod
    def of(cls, settings: Settings, depth: int) -> "Shape":
        if settings.tree == "best-first":
            if settings.width:
                raise GraftError("--width shapes a star. Size a best-first tree with --nodes.")
            return cls("best-first", depth, settings.nodes or DEFAULT_NODES)

        width = settings.width or DEFAULT_WIDTH
        nodes = settings.nodes or depth * width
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
        return cls("star", min(depth, nodes), nodes)

    @property
    def choices(self) -> int:
        """The most tokens that the builder can use at one depth."""
        return self.nodes if self.builder == "best-first" else -(-self.nodes // self.depth)
