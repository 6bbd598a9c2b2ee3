"""Stock vLLM's suffix decoding drafts for known answers here, with no engine.

The answers come one by one, so that each can draw on all the earlier ones.
"""

from types import SimpleNamespace

import torch
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from scripts.bench.replay.trees import Answer

DRAFTS = SpeculativeConfig.suffix_decoding_max_tree_depth


def with_suffixes(known: list[Answer]) -> list[Answer]:
    longest = max(len(each.prompt) + len(each.tokens) for each in known)
    text, length = torch.zeros(1, longest, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=text),
        total_len=SimpleNamespace(gpu=length),
        prompt_len=SimpleNamespace(np=[0]),
        req_id_to_index={"request": 0},
    )
    defaults = {name: getattr(SpeculativeConfig, name) for name in vars(SpeculativeConfig)}
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(**defaults | {"num_speculative_tokens": DRAFTS}),
        scheduler_config=SimpleNamespace(max_num_seqs=1),
        model_config=SimpleNamespace(max_model_len=longest),
    )
    speculator, answers = SuffixSpeculator(config, text.device, states), []
    batch = SimpleNamespace(num_reqs=1, idx_mapping=torch.zeros(1, dtype=torch.int32))
    for answer in known:
        whole, steps = [*answer.prompt, *answer.tokens], 0
        text[0, : len(whole)], states.prompt_len.np[0] = torch.tensor(whole), len(answer.prompt)
        length[0] = len(answer.prompt) + 1
        while length < len(whole):
            sampled = (1 + 0 * length, None, text[0, length - 1].long())
            drafts = speculator.propose(batch, *[None] * 4, *sampled, *[None] * 3)[0]
            rest = torch.tensor(whole[length : len(whole) - 1][:DRAFTS], dtype=torch.int64)
            length += 1 + int((drafts[: len(rest)] == rest).cumprod(0).sum())
            steps += 1
        speculator.on_requests_finished(["request"])
        answers.append(Answer(answer.prompt, answer.tokens, steps))
    return answers
