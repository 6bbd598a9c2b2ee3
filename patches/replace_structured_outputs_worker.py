"""An experiment may replace the object that applies a grammar's masks to the logits."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
            self.structured_outputs_worker = StructuredOutputsWorker(
                vocab_size=self.vocab_size, mask_stride=self.decode_query_len
            )
""",
    where="after",
    insert="""\
self.structured_outputs_worker = graft_hooks.replace(
    self, "structured_outputs_worker", self.structured_outputs_worker
)
""",
)
