"""Successors are the tokens that the target itself found likeliest after a short run of tokens.

They draft where no drafter does. One table is shared and never changes while the server runs. Each
request also has a table of its own, which learns from every row that verifies one of its nodes.
"""
