"""All that another experiment may import of the tree, to draft for it in a new way.

A drafter is a speculator that fills `choices` with lists of candidate tokens, and `follows` with
the list that comes after each candidate. The tree builds, sizes and verifies from those two.

There is a module for each moment: `config` is safe to import in every process, `speculators` in
a worker, and `kernels` without vLLM.
"""
