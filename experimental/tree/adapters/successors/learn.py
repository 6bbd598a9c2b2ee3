"""`graft learn` runs an engine of its own, with no drafts, to make a larger table."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from ...successors.counting import count
from ...successors.table import save
from ...successors.topics import built_in_prompts
from .writer import Prompt, Writer, vocabulary_of


def learn(vllm_flags: list[str], prompts: Sequence[Prompt], tokens: int, out: Path) -> int:
    """The result is the table's rows. Ctrl-C ends the writing early, and keeps what there is."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="graft learn", usage="see --help"))
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(vllm_flags)))
    writer = Writer(engine.engine_core.engine_core)
    shuffled = random.Random(0).sample(prompts, len(prompts))
    with tqdm(total=tokens, unit=" tokens", unit_scale=True) as bar:
        try:
            for written in writer.write(
                itertools.cycle(shuffled) if prompts else built_in_prompts()
            ):
                bar.update(min(written, tokens - bar.n))
                if bar.n == tokens:
                    break
        except KeyboardInterrupt:
            if not bar.n:
                raise
    table = count(writer.writings())
    save(table, out, vocabulary_of(engine.model_config))
    engine.engine_core.shutdown()
    return len(table.runs)
