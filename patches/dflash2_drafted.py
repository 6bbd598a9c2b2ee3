"""An experiment may read DFlash2's scores, which bypass the estimator's usual entry."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/spec_decode/dflash2/speculator.py",
    anchor="        if self.enable_adaptive_verification:\n",
    where="before",
    insert="graft_hooks.dflash2_drafted(self, num_reqs)",
)
