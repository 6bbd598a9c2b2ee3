"""Candidate tokens come from the drafter's logits, the request's own text and earlier answers."""
