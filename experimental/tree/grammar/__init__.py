"""With structured output, each node gets the mask that its own path leads to.

The worker sends a request's tree to the scheduler, which holds the grammar. While the target runs,
the scheduler builds the masks, and the worker then applies them to the logits. A node that gets no
mask cannot be accepted, so leaving one out costs only speed.
"""
