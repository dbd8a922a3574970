"""Executing this process again, because a runtime has started on other devices.

Three things cross the exec. The plan travels in the variables that `commit` would have written,
`_DEVSEL_RECORD` among them. The claim stays locked throughout, since its descriptors stay open. The
rest of the state, with those descriptors' numbers, travels in `_DEVSEL_RESPAWN`.

In the second life, `import devsel` calls `resume`, which takes up that state. When the program
reaches its use() again, `decide` finds the same request in the record, and keeps the plan.
"""

import os
import sys
from typing import Any, NoReturn

from _devsel_hook import notes
from devsel import _report
from devsel._claims.claim import Claim
from devsel._errors import TooLateError
from devsel._os import interrupts
from devsel._os.environ import AT_IMPORT, Changes, starting_environment, with_changes
from devsel._plan import codec, handover, record
from devsel._plan.codec import checked, checked_changes, optional
from devsel._process import beginning, hazards
from devsel._process.state import State, begin_job, commit, snapshot
from devsel._resolver.acquire import Grant
from devsel._text import flush_output, say


def respawn(state: State, variables: Changes, why: str, grant: Grant) -> NoReturn:
    """Start again in `state`, with `variables` written. Raise if that would do harm, or fails."""
    selector = grant.selector
    if hazard := hazards.first(state, grant.request.settings.respawn):
        obstacle, way_out = hazard
        raise TooLateError(f"too late to select '{selector}': {why}, and {obstacle}. {way_out}")
    interrupts.check()
    say(f"{_report.call_site()}: {why}; restarting for '{selector}', so earlier code runs again")
    grant.log()
    begin_job(state, grant)
    try:
        _execute_again(variables | {notes.RESPAWN: codec.pack(_encode(state))})
    finally:
        grant.release()


def resume() -> None:
    """Take up the state that `respawn` has left for this process."""
    state, env = snapshot()
    if resumed := codec.read(env, notes.RESPAWN, _decode):
        # This process has made the recorded plan itself, so no driver need confirm it.
        state = resumed._replace(plan=record.plan_in_scope(env))
    commit(state, {notes.RESPAWN: None})


def _execute_again(variables: Changes) -> NoReturn:
    """Execute with the first environment, directory and stdin position, and with `variables`."""
    flush_output()
    # Use the first environment, since runtimes write variables of their own into the current one.
    first_env = starting_environment() or AT_IMPORT
    env = with_changes(first_env, handover.with_the_paths(variables, first_env))
    here, offset = beginning.working_directory(), beginning.stdin_offset()
    try:
        if beginning.STDIN_OFFSET is not None:
            os.lseek(0, beginning.STDIN_OFFSET, os.SEEK_SET)
        if directory := _first_directory():
            os.chdir(directory)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)
    except OSError as error:
        if here:
            os.chdir(here)
        if offset is not None:
            os.lseek(0, offset, os.SEEK_SET)
        raise TooLateError(f"the restart failed: {error}. Select earlier, or set DEVSEL.") from None


def _first_directory() -> str | None:
    """The working directory at the start. The program may have left it before importing devsel.

    `__file__` is absolute. Without the relative path that was typed, it leaves that directory.
    """
    main = sys.modules.get("__main__")
    script = getattr(main, "__file__", None) or ""
    if getattr(main, "__spec__", None) is None:
        for argument in sys.orig_argv[1:]:
            if argument == script:  # What follows is the script's own arguments.
                break
            if script.endswith(os.sep + argument):
                return script.removesuffix(argument)
    return beginning.DIRECTORY


def _encode(state: State) -> dict[str, object]:
    return {
        "pid": os.getpid(),
        "has_chosen": state.has_chosen,
        "baseline": dict(state.baseline),
        "outer_tag": state.outer_tag,
        "child_selector": state.child_selector,
        "claim_of_use": state.claim_of_use.stored() if state.claim_of_use else None,
        "lifelong_claims": [claim.stored() for claim in state.lifelong_claims],
    }


def _decode(note: dict[Any, Any]) -> State | None:
    if note["pid"] != os.getpid():  # It is a parent's, which had not yet removed it.
        return None
    return State(
        has_chosen=checked(note["has_chosen"], bool),
        baseline=checked_changes(note["baseline"]),
        outer_tag=optional(note["outer_tag"], int),
        child_selector=optional(note["child_selector"], str),
        claim_of_use=None if note["claim_of_use"] is None else Claim.restored(note["claim_of_use"]),
        lifelong_claims=tuple(map(Claim.restored, note["lifelong_claims"])),
        has_respawned=True,
    )
