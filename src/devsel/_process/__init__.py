"""This process: the selection that it is under, and changing that.

The *allocation* is the devices that the process could see before its first use(), as left by a
scheduler, a parent or DEVSEL. Every number in a selector counts inside it, and no selection leaves
it. The plan *in force* is the one that the environment now shows. To *respawn* is to execute the
process again.
"""
