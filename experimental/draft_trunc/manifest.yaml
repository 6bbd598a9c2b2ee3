overlay: compose/draft_trunc.yaml
settings:
  trunc:
    probability: true
    auto: true
    metavar: TAU|auto
    help: on a MoE, skip the drafts whose chance is under TAU, or does not pay for their experts
  live:
    whole: [0, 255]
    needs: trunc
    replaces: trunc
    metavar: "N"
    help: with --trunc 0, keep the first N drafts instead
  uncut_every:
    whole: [2, 1000]
    needs: trunc
    metavar: "N"
    help: "leave every Nth step uncut, to learn from (default: 4)"
  trunc_log:
    needs: trunc
    metavar: FILE
    help: log every step's drafts there
