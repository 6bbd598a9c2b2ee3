"""Another experiment may import this package in order to draft trees in a new way.

Such an experiment supplies a speculator that fills `choices` with lists of candidate tokens, and
`follows` with the list that continues each candidate. The tree experiment does the rest.

`config` is safe to import in every process, `speculators` only in a worker, and `kernels` needs no
vLLM.
"""
