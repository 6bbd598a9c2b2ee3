"""graft: patches and experiments for a pinned vLLM."""

from graft.moved import keep_names

_MOVED = {
    "ab": "client.ab",
    "ab.command": "client.ab.command",
    "ab.comparison": "client.ab.comparison",
    "ab.load": "client.ab.load",
    "ab.options": "client.ab.options",
    "ab.outputs": "client.ab.outputs",
    "ab.report": "client.ab.report",
    "ab.sides": "client.ab.sides",
    "ab.tune": "client.ab.tune",
    "ab.verdict": "client.ab.verdict",
    "address": "client.address",
    "api": "client.api",
    "baked": "launch.baked",
    "control.command": "client.ctl",
    "control.feature": "engine.control",
    "control.metrics": "engine.control_metrics",
    "control.watcher": "engine.watcher",
    "control.writer": "client.writer",
    "device_counts": "engine.device_counts",
    "drafter": "launch.drafter",
    "drift": "client.drift",
    "metrics": "engine.metrics",
    "nvrtc": "engine.compiler",
    "plugin": "engine.plugin",
    "prompts": "client.prompts",
    "report": "engine.report",
    "serve": "launch.serve",
    "status": "client.status",
    "topk.nvrtc": "engine.compiler",
}
keep_names(__name__, _MOVED)
