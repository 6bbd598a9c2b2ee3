"""Tokens a step for each TAU on a real MoE and its drafter. Runs on the emulator too.

The prompts first run uncut, one at a time. That teaches the estimator, and gives the log that
scripts.trunc_step replays.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from graft import cli, emulator
from graft.launch.drafter import speculative_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("prompts", type=Path, help="a JSON list of texts")
    parser.add_argument("log", type=Path, help="where to write the log of the uncut run")
    parser.add_argument("--taus", nargs="+", default=["0.1", "0.2", "0.3", "0.5"])
    args = parser.parse_args()
    prompts = json.loads(args.prompts.read_text("utf-8-sig"))

    with tempfile.TemporaryDirectory() as folder:
        control, log = Path(folder, "control.yaml"), Path(folder, "log.jsonl")
        os.environ.update(GRAFT_TRUNC="0", GRAFT_CONTROL=str(control), GRAFT_TRUNC_LOG=str(log))
        os.environ.update(emulator.ENVIRONMENT if emulator.needed() else {})
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        from vllm import LLM, SamplingParams

        chain = speculative_config(args.model, args.drafter, None)
        llm = LLM(args.model, speculative_config=chain, max_model_len=2048, moe_backend="triton")
        params = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)

        def report(name: str) -> None:
            records = map(json.loads, log.read_text().splitlines())
            steps = [record for record in records if record["kind"] == "step"]
            gained, live = (
                sum(s[key] for s in steps) / len(steps) for key in ("sampled", "verified")
            )
            print(f"{name}: {gained:.2f} tokens a step from {live:.1f} live drafts", flush=True)

        for prompt in prompts:
            llm.generate(prompt, params, use_tqdm=False)
        report("off")
        args.log.write_bytes(log.read_bytes())
        for tau in args.taus:
            log.unlink()
            assert cli.main(["ctl", "--control", str(control), "tau", tau]) == 0
            llm.generate(prompts, params, use_tqdm=False)
            report(f"tau {tau}")


if __name__ == "__main__":
    main()
