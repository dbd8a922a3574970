"""Time whole processes in pairs. It runs on the made-up machine, so that setting that up is free.

Its argument is JSON: the number of pairs, then two jobs, each a command and its variables.
"""

import json
import os
import statistics
import sys
import time

QUIET = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]


def seconds(command, variables):
    env = os.environ | variables
    began = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp(command[0], command, env, file_actions=QUIET), 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began


count, job, base = json.loads(sys.argv[1])
pairs = []
for turn in range(count + 2):  # They take turns at going first, and two pairs warm the caches.
    order = 1 if turn % 2 else -1
    pairs.append([seconds(*which) for which in (job, base)[::order]][::order])
ratio = statistics.median(ours / theirs for ours, theirs in pairs[2:])
print(
    json.dumps([ratio, *(1000 * statistics.median(side) for side in zip(*pairs[2:], strict=True))])
)
