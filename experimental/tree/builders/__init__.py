"""A builder turns the drafter's candidates, and the request's own text, into a tree."""
