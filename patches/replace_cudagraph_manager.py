"""An experiment may replace the target's graph manager, whose mode the drafter then takes."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/worker/gpu/model_runner.py",
    anchor="""\
        if self.speculator is not None:
            # After set_attn, so the speculator can size its cudagraph mode
""",
    where="before",
    insert="""\
self.cudagraph_manager = graft_hooks.replace(
    self, "cudagraph_manager", self.cudagraph_manager
)
cudagraph_mode = self.compilation_config.cudagraph_mode = self.cudagraph_manager.cudagraph_mode
""",
)
