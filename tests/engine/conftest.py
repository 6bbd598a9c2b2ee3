import asyncio

import pytest


@pytest.fixture(scope="package")
def start_scripted(models, tmp_path_factory):
    from tests.engine.parser_texts import save_tokenizer
    from tests.engine.scripted import Scripted

    flags = ["--model", models.dense, "--served-model-name", "m", "--max-model-len", "512"]
    flags += ["--tokenizer", save_tokenizer(tmp_path_factory.mktemp("tokenizer"))]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-scale-out"]
    with asyncio.Runner() as runner:
        yield lambda *more, **variables: Scripted(runner, [*flags, *more], variables)


@pytest.fixture(scope="package")
def scripted(start_scripted):
    return start_scripted(GRAFT_TREE="best-first", GRAFT_MEMORY="1024", VLLM_ENABLE_COHERE_API="1")
