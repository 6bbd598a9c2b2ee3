"""Settings that do not change the compiled model stay out of the key of its cache."""

from graft.patcher import Patch

PATCH = Patch(
    file="config/vllm.py",
    anchor='            factors["additional"] = self.additional_config\n',
    where="after",
    insert="graft_hooks.compile_factors(self, factors)",
)
