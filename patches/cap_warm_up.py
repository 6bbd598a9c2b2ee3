"""vLLM's warm-up may fill every slot, and a block drafter would then write past its buffers."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/warmup.py",
    anchor="    max_prefill_reqs = model_runner.max_num_reqs - num_decode_reqs\n",
    where="after",
    insert="max_prefill_reqs -= graft_hooks.cap_warm_up(model_runner)",
)
