overlay: compose/tree.yaml
settings:
  tree:
    choices: [auto, best-first, path, star, branches]
    help: verify a tree of drafts, not a chain
  nodes:
    whole: [1, 255]
    auto: true
    needs: tree
    metavar: N|auto
    help: "nodes in a tree (default: auto, unless --width)"
  max_nodes:
    whole: [1, 255]
    needs: tree
    metavar: "N"
    help: "the most nodes that auto picks (default: 63; 15 with MLA or one path; depth times width for a star)"
  width:
    whole: [1, 255]
    needs: tree
    metavar: W
    help: "a star's choices at each depth, or the branches (default: 4)"
  scores:
    choices: [tuned, drafter]
    needs: tree
    help: "what ranks the nodes (default: tuned)"
  quantize_drafter:
    choices: [auto, "off"]
    needs: tree
    help: "run a large DFlash drafter in fp8 on Hopper (default: auto)"
  drafter_window:
    whole: [64, 1048576]
    needs: tree
    metavar: TOKENS
    help: "the latest tokens that a DFlash drafter attends to (default: all)"
  memory:
    whole: [0, 8388608]
    needs: tree
    metavar: TOKENS
    help: "also draft from this many tokens of earlier answers (default: 0, for none)"
  successors:
    needs: tree
    metavar: auto|off|TABLE
    help: "also draft the target's own likeliest tokens, from a table that the server makes, or that `graft learn` made (default: auto with no drafter)"
