overlay: compose/branch_draft.yaml
needs: [tree]
settings:
  draft_path:
    choices: [auto, kernel, loop]
    needs: tree
    help: "how Gemma-4's assistant drafts branches (default: auto, whichever measures faster)"
