"""Questions that start a runtime, and so are asked in a child process.

The child imports these files as top-level modules. They import nothing from devsel, and return
only what `marshal` can carry.
"""
