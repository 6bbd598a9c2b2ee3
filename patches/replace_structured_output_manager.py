"""An experiment may replace the object that compiles grammars and builds their masks."""

from graft.patcher import Patch

PATCH = Patch(
    file="v1/engine/core.py",
    anchor="        self.structured_output_manager = StructuredOutputManager(vllm_config)\n",
    where="after",
    insert="""\
self.structured_output_manager = graft_hooks.replace(
    self, "structured_output_manager", self.structured_output_manager
)
""",
)
