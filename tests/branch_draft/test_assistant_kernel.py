import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

from graft.errors import GraftError
from graft.experimental.branch_draft.assistant.kernel import SingleLaunch
from graft.experimental.tree.candidates.choices import Choices, list_of
from graft.experimental.tree.candidates.shortlist import noise_of
from graft.experimental.tree.verify.walk import Noise
from tests.branch_draft.assistant import random_case, reference_step

ODD = {"hidden": 32, "backbone": 40, "inner": 24, "heads": 3, "head": (16, 8, 4)}
ODD["layers"] = [(16, 1, 5), (32, 3, 0)]
REAL = {"hidden": 256, "backbone": 1536, "inner": 2048, "heads": 4, "head": (2048, 128, 32)}
REAL["layers"] = [(256, 1, 512)] * 3 + [(512, 1, 0)]


def prepare(device, dtype, shape, lengths, depth, width, is_best_first=False, count=4, tiles=None):
    torch.manual_seed(depth)
    model, batch = random_case(device, dtype, lengths, **shape)
    lists = [[list_of(step, lane, depth, width) for lane in range(width)] for step in range(depth)]
    choices = Choices.allocate((len(lengths), 1 + (depth - 1) * width, count), device)
    follows = torch.full_like(choices.tokens, -1, dtype=torch.int32)
    outputs = (choices, follows, torch.tensor(lists, device=device))
    idx_mapping = torch.arange(len(lengths), device=device)
    noise = Noise(gumbel_noised_argmax, idx_mapping % 2 * 0.7, idx_mapping + 5, False)
    return SingleLaunch(model, *outputs, is_best_first, tiles), batch, noise


def check(launch, batch, noise, is_best_first, tolerance):
    """Follows the kernel's own tokens and states, so that a near-tie does not spread."""
    launch(batch, noise)
    tokens, scores, follows, lists = launch.outputs
    every = torch.arange(len(launch.model.members), device=lists.device)[None]
    for request, slot in enumerate(batch.idx_mapping[:, None]):
        row = batch.query_start_loc[request + 1] - batch.rejected[request] - 1
        beam = [(0.0, int(batch.last_tokens[slot]), batch.hidden_states[row])]
        for step, own in enumerate(lists.tolist()):
            bids, position = {}, (batch.lengths - batch.rejected)[request, None].long() + step
            for lane, (so_far, *inputs) in enumerate(beam):
                logits, state = reference_step(launch.model, batch, request, *inputs)
                expected = (logits + noise_of(every, slot, position, noise)[0]).log_softmax(0)
                at, kept = (request, own[lane]), launch.states[request, step, lane]
                for wanted in (expected[tokens[at]], expected.topk(len(tokens[at])).values):
                    torch.testing.assert_close(scores[at], wanted, atol=tolerance, rtol=0)
                torch.testing.assert_close(kept, state)
                for rank, token in enumerate(tokens[at].tolist()):
                    bids[lane, rank] = (so_far + float(scores[at][rank]), token, kept)
            picks = [(lane, 0) if step else (0, lane) for lane in range(len(own))]
            if is_best_first and step + 1 < len(lists):
                others = sorted(bids.keys() - {(0, 0)}, key=lambda pick: (-bids[pick][0], pick))
                picks[1:] = others[: len(own) - 1]
                found = [int(follows[request, own[lane], rank]) for lane, rank in picks]
                assert found == lists[step + 1].tolist()
            beam = [bids[pick] for pick in picks]


@pytest.mark.parametrize(("width", "is_best_first"), [(1, False), (2, False), (3, True)])
def test_every_list_is_the_references(device, width, is_best_first):
    case = prepare(device, torch.float32, ODD, [1, 70], 3, width, is_best_first, tiles=4)
    check(*case, is_best_first, tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "is_best_first"), [(2, False), (4, True)])
def test_the_real_shape_gives_one_result_for_any_number_of_blocks(device, width, is_best_first):
    count = 32 if is_best_first else width
    case = prepare(device, torch.bfloat16, REAL, [1024, 333], 7, width, is_best_first, count)
    check(*case, is_best_first, tolerance=3e-3)
    launch, batch, noise = case
    expected = [each.clone() for each in launch.outputs]
    for blocks in (1, 3, 8, None, None):
        launch.outputs[0].zero_()
        launch(batch, noise, blocks=blocks)
        assert all(map(torch.equal, launch.outputs, expected))


def test_blocks_that_cannot_all_run_at_once_are_refused(device):
    launch, batch, noise = prepare(device, torch.float32, ODD, [1, 70], 3, 2)
    with pytest.raises(GraftError, match="4 groups of 500 blocks do not fit"):
        launch(batch, noise, blocks=500)
