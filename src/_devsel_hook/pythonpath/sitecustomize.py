"""Start the hook in a Python that has no devsel.

The hand-over puts this folder on PYTHONPATH. Any Python may come to read this file, even Python 2,
so it uses only the oldest syntax.
"""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]

# Where devsel is installed, its own hook has run already.
if sys.version_info >= (3, 8) and "_devsel_hook" not in sys.modules:
    # devsel's own folder holds other packages too, so it is on the path for this import only.
    sys.path.insert(0, os.path.dirname(os.path.dirname(folder)))
    try:
        import _devsel_hook
    except BaseException as error:  # `site` would print it, and then run the script unguarded.
        advice = "The program did not run. Install devsel again."
        sys.stderr.write("devsel: cannot start: " + repr(error) + "\n" + advice + "\n")
        sys.stderr.flush()
        os._exit(1)
    del sys.path[0]
    _devsel_hook.start(has_devsel=False)

# This file hides the Python's own sitecustomize, which must still run. `site` expects the
# ImportError if there is none. Python 2 would clear a module to which nothing refers.
this_module = sys.modules.pop(__name__)
__import__(__name__)
