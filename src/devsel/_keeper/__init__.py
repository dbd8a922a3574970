"""The keeper: a small process for each job and each hold, which has copies of its locks.

It keeps the locks for those of a job's processes that have closed theirs, and tells other users
which processes are the job's. It is no part of what makes a claim safe: without it, every process
that has its own descriptors still keeps the card.
"""
