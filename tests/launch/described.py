"""Run `graft check` for many models and GPUs in one process, which imports vLLM only once."""

import functools
import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from graft import emulator
from graft.cli import main
from tests.launch.remedies import advised


def check_all(jobs):
    """Return what `graft check WORDS --json` prints for each job, with its exit code as `code`.

    If the server does not start, `remedies` holds the same for each remedy that is printed.
    """
    variables = {name: v for name, v in os.environ.items() if name not in emulator.ENVIRONMENT}
    answers = subprocess.check_output(
        [sys.executable, "-m", __name__],
        input=json.dumps(list(jobs.values())),
        text=True,
        env=variables | {"HF_HUB_OFFLINE": "1"},
        cwd=Path(__file__).parents[2],
    )
    return dict(zip(jobs, json.loads(answers.splitlines()[-1]), strict=True))


@functools.lru_cache(maxsize=1)  # and so runs only when the GPU changes
def _forget_the_last_gpu(gpu):
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm."):
            classes = [each for each in vars(module).values() if type(each) is type]
            for owner in (module, *classes):
                for each in vars(owner).values():
                    each = each.__func__ if type(each) in (classmethod, staticmethod) else each
                    is_cached = type(each) is functools._lru_cache_wrapper
                    if is_cached and each.__module__.startswith(_REMEMBER_THE_GPU):
                        each.cache_clear()


_REMEMBER_THE_GPU = (
    "vllm.model_executor.kernels",
    "vllm.model_executor.layers",
    "vllm.platforms",
    "vllm.utils.deep_gemm",
    "vllm.utils.flashinfer",
    "vllm.v1.attention",
)


@functools.cache
def _check(*words):
    _forget_the_last_gpu(words[words.index("--gpu") + 1])
    with redirect_stdout(io.StringIO()) as printed:
        code = main(["check", *words, "--json"])
    return json.loads(printed.getvalue() or "{}") | {"code": code}


if __name__ == "__main__":
    results = []
    for words in json.load(sys.stdin):
        commands = advised(words, _check(*words).get("refusal") or "")
        remedies = {text: _check(*command) for text, command in commands.items()}
        results.append(_check(*words) | {"remedies": remedies})
    print(json.dumps(results), flush=True)
