"""An experiment may replace the object that commits a step's recurrent states."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_states/mamba_hybrid.py",
    anchor="""\
        self.recoverssm = (
            RecoverSSMState() if self.cache_config.use_kda_recoverssm else None
        )
""",
    where="after",
    insert='self.recoverssm = graft_hooks.replace(self, "recoverssm", self.recoverssm)',
)
