"""Trees add these counters to /metrics. Each name comes with its help."""

OUTCOMES = {
    "nodes_verified": "Live nodes that the target has verified.",
    "side_branch_rescues": "Steps that accepted a node other than its parent's first choice.",
    "full_accepts": "Steps that accepted a path of the tree's whole depth.",
}
PAYOFF = {
    "step_seconds": "Time of the steps for which a speed-up was estimated.",
    "plain_step_seconds": "Estimated time of those steps' tokens with no speculation.",
}
