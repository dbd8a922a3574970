"""The resolver: `acquire` takes a request and a machine, and gives a grant with its plans.

It may wait, and may take a claim, but it writes no variable and none of this process's state.
docs/architecture.md follows a request through the modules.
"""
