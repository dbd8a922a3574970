"""This process: the selection that it is under, and changing that.

startup    what the start-up hook and `import devsel` do
use        devsel.use(), which is `decide` and then `apply` or `keep`
decide     whether a request repeats the one in force (pure)
apply      resolve a request, and commit its plan or restart for it
keep       go on under the plan in force; devsel.current()
state      what is remembered between calls, and `commit`, the only writer of os.environ
restart    executing the process again; `hazards` may forbid it, and `beginning` says from where
calls      answering the use() calls that a multiprocessing worker imports again
children   warnings about other processes that a selection does not reach
report     warnings, and the line that says what was selected
"""
