"""The start-up hook: what has to run inside every Python of a job, before its script.

It lies outside devsel for three reasons. It must work when devsel is broken. A guarded child must
not pay for importing devsel, or even `typing`. And it also runs in a Python, from 3.8 on, that has
no devsel.

Python calls `start` through zz_devsel.pth, or from 3.15 on through zz_devsel.start. A Python
without devsel calls it through pythonpath/sitecustomize.py.

PYTEST_DONT_REWRITE, since this runs before pytest could.
"""

import os
import sys

_has_run = False


def start(has_devsel: bool = True) -> None:
    """Take up an inherited selection and apply DEVSEL, or end the process before its script."""
    global _has_run
    has_work = os.environ.get("DEVSEL") or "_DEVSEL_RECORD" in os.environ
    # `site` reads a virtual environment's files twice, and then sitecustomize.
    if _has_run or (has_devsel and "devsel" in sys.modules) or not has_work:
        return
    _has_run, modules_before = True, set(sys.modules)
    try:
        from _devsel_hook import program

        if program.is_resource_tracker():
            _leave_the_job()
        if has_devsel and program.is_deviceless_tool():
            os.environ.pop("DEVSEL", None)
        elif not (has_devsel and program.only_passes_devsel_on()):
            # This runs part-way through `site`, and torch or pynvml may lie in a later folder.
            later = program.folders_still_to_come() if has_devsel else []
            sys.path += later
            _take_up_selection(has_devsel)
            sys.path[:] = [folder for folder in sys.path if folder not in later]
        program.make_way(modules_before)
    except BaseException as error:
        # `site` would print an exception and then run the script anyway, on any device.
        os._exit(_report(error))


def _take_up_selection(has_devsel: bool) -> None:
    from _devsel_hook import guard, notes

    is_guarded = guard.start()
    if notes.CAP in os.environ:
        from _devsel_hook import cap

        cap.start()
    if binding := notes.in_force(notes.CPUS, {"cpus"}):
        del os.environ[notes.CPUS]  # Children inherit the binding, or one that the program makes.
        _bind(set(binding["cpus"]))
    may_be_in_a_new_job = notes.Scope.of(os.environ).ids and not is_guarded
    needs_devsel = os.environ.get("DEVSEL") or "LOCAL_RANK" in os.environ or may_be_in_a_new_job
    if has_devsel and needs_devsel:
        _run_devsel()
    elif may_be_in_a_new_job:
        guard.leave_submitters_selection()


def _run_devsel() -> None:
    import gc

    # Importing makes many objects and no garbage, so they go straight to the oldest generation.
    was_collecting = gc.isenabled()
    gc.disable()
    selector = os.environ.pop("DEVSEL", None)  # Or importing devsel would apply it.
    from devsel._process.startup import select

    if selector is not None:
        os.environ["DEVSEL"] = selector
    select()
    if was_collecting:
        gc.freeze()
        gc.unfreeze()  # If `__main__` stayed frozen, its files would not be flushed at exit.
        gc.enable()


def _leave_the_job() -> None:
    """Keep no card, or a program could not give one back with a second use()."""
    from _devsel_hook import notes

    if sys.platform == "linux" and notes.LOCKS in os.environ:
        import resource

        resource.setrlimit(notes.TAG, (resource.getrlimit(notes.TAG)[1],) * 2)
        joined = os.environ[notes.LOCKS].partition(" ")[0]
        if joined.isdigit() and os.path.isdir(f"/proc/self/fd/{joined}"):
            os.close(int(joined))


def _bind(cpus: "set[int]") -> None:
    if sys.platform == "linux" and hasattr(os, "sched_setaffinity"):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cpus & allowed or allowed)


def _report(error: BaseException) -> int:
    """Say why the program does not run, and give the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    status = getattr(error, "_exit_status", None)
    message = error if status else f"cannot start: {error!r}"
    unset = "remove it" if sys.platform == "win32" else "`unset DEVSEL`"
    fix = f"Change DEVSEL, or {unset} to run without it" if status else "Install devsel again"
    advice = f"The program did not run. {fix}."
    try:
        os.write(2, f"devsel: {message}\n{advice}\n".encode(errors="backslashreplace"))
    except OSError:
        pass
    return status or 1
