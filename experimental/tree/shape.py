"""The settings decide a tree's `Shape`: its builder and its size."""

from dataclasses import dataclass, replace

from graft.errors import GraftError
from graft.settings import MAX_NODES, NODE_SIZES, Settings

from .rounding import cdiv

DEFAULT_NODES = 63
DEFAULT_LATENT_NODES = 15  # with MLA, a row costs far more attention than its keys take to read
DEFAULT_WIDTH = 4
PATH = "path"  # a tree with no side branch, which vLLM's own layers take for a chain
_PATH_NODES, _RECURRENT_PATH_NODES = 15, 7  # vLLM keeps a recurrent state for each draft
_LOOKUP_DEPTH = 31  # that a path may reach by following the request's own text
_TUNED_CHOICES = 32
_LOOKUP_CHAIN = 7
_LEAST_MEMORY = 256


@dataclass(frozen=True)
class Shape:
    builder: str
    depth: int  # K: what the drafter drafts; 0 if there is none
    nodes: int  # N: the most that the target verifies, the root aside
    is_tuned: bool = False
    is_auto: bool = False
    width: int = 1  # W: the branches that the drafter continues at once
    memory: int = 0  # the tokens of earlier answers that are kept
    has_successors: bool = False
    may_share_graphs: bool = False  # with prefills, since the user chose no cudagraph_mode
    is_small_gpu: bool = False  # decided once, since the ranks' GPUs may differ

    @classmethod
    def of(
        cls, settings: Settings, depth: int, can_branch: bool = False, is_latent: bool = False
    ) -> "Shape":
        assert settings.tree
        is_best_first = settings.tree == "best-first"
        _check_sources(settings)
        is_sized = settings.nodes or (settings.width and not is_best_first)
        is_auto = settings.nodes == "auto" or not is_sized
        if settings.max_nodes and not is_auto:
            raise GraftError("--max-nodes limits --nodes auto. Leave it out, or give --nodes auto.")
        given = settings.nodes if isinstance(settings.nodes, int) else settings.max_nodes
        width = settings.width or DEFAULT_WIDTH
        if not can_branch and (settings.tree == "branches" or (is_best_first and settings.width)):
            raise GraftError(
                "--width shapes a star, or branches. Those need an experiment that is not mounted: "
                "add `-f compose/branch_draft.yaml`. Size a best-first tree with --nodes."
            )
        if can_branch and (width > _TUNED_CHOICES or (depth - 1) * width > MAX_NODES):
            raise GraftError(
                f"At most {_TUNED_CHOICES} branches, of {MAX_NODES} nodes together, can be "
                "drafted. Lower --width or --depth."
            )
        modes = (settings.scores != "drafter", is_auto, width if can_branch else 1)
        if is_best_first:
            nodes = given or (DEFAULT_LATENT_NODES if is_latent else DEFAULT_NODES)
            return cls("best-first", depth, nodes, *modes, settings.memory or 0, learns(settings))

        nodes = given or depth * width
        if nodes > MAX_NODES:
            raise GraftError(
                f"A tree of depth {depth} and width {width} has {nodes} nodes, and the limit is "
                f"{MAX_NODES}. Lower --depth or --width, or give --nodes."
            )
        if (settings.width or can_branch) and nodes > depth * width:
            raise GraftError(
                f"A tree of depth {depth} and width {width} cannot fill {nodes} nodes. Give only "
                "one of --width and --nodes."
            )
        return cls(settings.tree, min(depth, nodes), nodes, *modes)

    @classmethod
    def of_path(
        cls, settings: Settings, depth: int, is_recurrent: bool, is_fixed: bool = False
    ) -> "Shape":
        """With `is_fixed`, the drafter is vLLM's own, which has one number for depth and nodes."""
        if settings.width:
            raise GraftError("One path has no --width. Leave that out, or give another --tree.")
        shape = cls.of(settings.with_values(tree="best-first"), depth)
        given = settings.nodes if isinstance(settings.nodes, int) else settings.max_nodes
        most = depth if is_fixed or not shape.is_tuned else MAX_NODES
        if given and given > most:
            raise GraftError(
                f"This path holds at most the drafter's {most} tokens. Lower --nodes or "
                "--max-nodes, or raise --depth."
            )
        usual = max(depth, _PATH_NODES)
        if is_recurrent:
            usual = min(depth or _RECURRENT_PATH_NODES, _RECURRENT_PATH_NODES)
        nodes = given or (depth if is_fixed else min(usual, most))
        return replace(shape, builder=PATH, nodes=nodes, depth=nodes if is_fixed else depth)

    @property
    def is_path(self) -> bool:
        return self.builder == PATH

    @property
    def is_calibrated(self) -> bool:
        """Learned chances decide the shape only of a best-first tree or a path, if tuned.

        A star and branches have fixed shapes, so tuned scores only reorder their candidates.
        """
        return self.is_tuned and self.builder in ("best-first", PATH)

    @property
    def max_depth(self) -> int:
        if self.is_path:
            return self.nodes
        return min(self.nodes, max(self.depth, _LOOKUP_DEPTH)) if self.is_calibrated else self.depth

    @property
    def choices(self) -> int:
        """The builder can use at most this many tokens from one list."""
        if self.builder == "star":
            return cdiv(self.nodes, self.depth)
        if self.is_path and not self.is_tuned:
            return 1
        if self.builder == "branches":
            return self.width
        return _TUNED_CHOICES if self.is_tuned else max(self.nodes, self.width)

    @property
    def chain_nodes(self) -> int:
        """A step has this many nodes while the control file asks for the plain chain."""
        return min(self.depth or _LOOKUP_CHAIN, self.nodes)

    @property
    def sizes(self) -> list[int]:
        """A tree can have these numbers of nodes, in ascending order."""
        return [*(size for size in NODE_SIZES if self.is_auto and size < self.nodes), self.nodes]


def learns(settings: Settings) -> bool:
    return settings.successors is not None and settings.successors.lower() != "off"


def _check_sources(settings: Settings) -> None:
    source = "--memory" if settings.memory else learns(settings) and "--successors"
    if source and (settings.tree != "best-first" or settings.scores == "drafter"):
        other = "--scores drafter" if settings.tree == "best-first" else f"--tree {settings.tree}"
        raise GraftError(
            f"{source} does nothing with {other}. It needs tuned scores, and --tree best-first "
            "or path."
        )
    if settings.memory and settings.memory < _LEAST_MEMORY:
        raise GraftError(
            f"--memory counts tokens, and needs at least {_LEAST_MEMORY} to hold an answer. Try "
            "--memory 1000000, or 0 for none."
        )
