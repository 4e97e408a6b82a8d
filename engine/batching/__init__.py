"""How large a batch is, how many threads it has and when it starts. No threads; time is passed in.

Measured cost chooses these parameters and nothing else: every choice gives the same results.
"""
