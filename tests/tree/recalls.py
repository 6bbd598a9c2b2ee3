"""Shows what the memory of earlier answers gave to the requests of an engine in this process."""

from collections import Counter

from graft.engine.state import RunnerState
from graft.experiments import StepHooks
from tests.probe import trees_of


class Recalls(StepHooks):
    def __init__(self, started):
        runner = started.llm.llm_engine.model_executor.driver_worker.model_runner
        self.tuned = trees_of(runner).step.builder
        self.offered = Counter()  # by slot: candidates from the memory, along accepted paths
        self.accepted = 0  # tokens that the memory had proposed, and the request's text had not
        RunnerState.of(runner).steps.append(self)

    def take(self):
        taken, self.offered, self.accepted = (self.offered, self.accepted), Counter(), 0
        return taken

    def after_sample(self, batch, num_sampled, hidden_states, aux_hidden_states):
        if not batch.num_draft_tokens:
            return
        trees, evidence = self.tuned.trees, self.tuned.evidence
        for request in batch.num_draft_tokens_per_req.nonzero()[0]:
            slot = int(batch.idx_mapping[request])
            path = trees.paths[slot, : int(num_sampled[request])].long()
            matches = evidence.matches[slot, path]
            self.offered[slot] += int((matches >= 16).sum())
            is_next = evidence.tokens[slot, path[:-1]] == trees.tokens[slot, path[1:], None]
            is_remembered = (matches[:-1] >= 16) & (matches[:-1] % 16 == 0)
            self.accepted += int((is_next & is_remembered).sum())
