import pytest
import torch

from graft.experimental.branch_draft.fork import fork
from graft.experimental.tree.candidates.choices import Choices, list_of
from graft.experimental.tree.trees import Trees


@pytest.mark.parametrize("is_best_first", [False, True])
@pytest.mark.parametrize(
    ("depth", "width", "count"), [(2, 1, 1), (5, 3, 3), (9, 5, 32), (3, 20, 63)]
)
def test_lanes_continue_the_chain_and_the_best_other_paths(
    device, depth, width, count, is_best_first
):
    torch.manual_seed(depth)
    top = torch.randn(2, 1 + (depth - 1) * width, 100).log_softmax(-1).topk(count)
    choices = Choices(top.indices.to(device), top.values.to(device))
    lists = [[list_of(step, lane, depth, width) for lane in range(width)] for step in range(depth)]
    drafted = Trees.allocate(2, (depth - 1) * width, depth, device)
    drafted.ancestors[:, 0, 0] = 1
    ids, sources = torch.zeros(2, 2 * width, dtype=torch.int64, device=device)
    follows = torch.full_like(choices.tokens, 77, dtype=torch.int32)
    state = (torch.ones(2, width, device=device), follows, drafted, choices)

    beams = [[(0.0, 1)], [(0.0, 1)]]  # each lane's score, and its ancestors as bits
    for step in range(1, depth):
        fork(ids, sources, *state, torch.tensor(lists, device=device), step, is_best_first)
        for request, beam in enumerate(beams):
            own = lists[step - 1][: len(beam)]
            bids = {
                (lane, rank): score + float(top.values[request, own[lane], rank])
                for lane, (score, _) in enumerate(beam)
                for rank in range(count)
            }
            picks = [(0, lane) if step == 1 else (lane, 0) for lane in range(width)]
            if is_best_first:
                picks[1:] = sorted(bids.keys() - {(0, 0)}, key=bids.get, reverse=True)[: width - 1]
            expected, first = torch.full((len(beam), count), -1), 1 + (step - 1) * width
            beams[request] = [
                (bids[pick], beam[pick[0]][1] | 1 << first + n) for n, pick in enumerate(picks)
            ]
            for lane, (source, rank) in enumerate(picks):
                row, expected[source, rank] = request * width + lane, lists[step][lane]
                assert ids[row] == int(top.indices[request, own[source], rank])
                assert sources[row] == request * len(beam) + source
                words = drafted.ancestors[request, first + lane].cpu().numpy().tobytes()
                assert int.from_bytes(words, "little") == beams[request][lane][1]
            assert follows[request, own].tolist() == expected.tolist()
