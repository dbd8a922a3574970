"""Carrying a selection into a container of Apptainer or Singularity that starts with --cleanenv.

Copies of the variables do that. But a copy would overrule a launcher that deals out the cards,
and a scheduler's new mask. So a file of ours has the container take the present values, and the
copies count only where the user names another file.
"""

import os

from _devsel_hook import ceilings, notes
from devsel._os.environ import Changes, Environment
from devsel._plan.plan import Plan

_FILE = os.path.join(os.path.dirname(__file__), "passed.env")
_FILE_VARIABLES = ("APPTAINER_ENV_FILE", "SINGULARITY_ENV_FILE")


def copies_for(plan: Plan) -> Changes:
    names = [*plan.backend_variables, *(ceilings.NAMES if plan.cap else ())]
    return {
        **notes.for_containers(plan.backend_variables),
        notes.PASSED: " ".join(filter(str.isidentifier, names)),  # A shell evaluates them.
    }


def naming_the_file(env: Environment) -> Changes:
    """The changes that name it for as long as `env` has variables to pass. The user's own stays."""
    if any(env.get(name, _FILE) != _FILE for name in _FILE_VARIABLES):
        return {}
    is_needed = notes.PASSED in env and os.path.isfile(_FILE)  # A bundle may lack it.
    return dict.fromkeys(_FILE_VARIABLES, _FILE if is_needed else None)
