"""`python users.py UID [hidepid] -- COMMAND`: run a command as another real user. It needs root.

This Python and the rig may lie in folders that are closed to others. In a mount namespace of the
command's own, such a folder is replaced by an open one that has only what the command needs.
"""

import ctypes
import os
import sys
from pathlib import Path

_NEW_MOUNTS, _BIND, _RECURSIVE, _PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if _libc.mount(*map(os.fsencode, (source, target, kind)), flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def open_the_way_to(paths):
    for folder in sorted({folder for path in paths for folder in path.parents}):
        if not folder.stat().st_mode & 0o001:
            closed = os.open(folder, os.O_RDONLY)
            mount("none", folder, "tmpfs", options="mode=755")
            for name in {p.relative_to(folder).parts[0] for p in paths if folder in p.parents}:
                (folder / name).mkdir()
                mount(f"/proc/self/fd/{closed}/{name}", folder / name, flags=_BIND | _RECURSIVE)
            os.close(closed)


def main(uid, *words):
    options, command = words[: words.index("--")], words[words.index("--") + 1 :]
    if _libc.unshare(_NEW_MOUNTS):
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    lists = (os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "PYTHONPATH"))
    needed = [here := os.getcwd(), sys.prefix, sys.base_prefix, *":".join(lists).split(":")]
    needed += [os.path.dirname(os.path.dirname(word)) for word in command if os.path.isabs(word)]
    open_the_way_to([Path(path).resolve() for path in needed if os.path.isdir(path)])
    if "hidepid" in options:
        mount("proc", "/proc", "proc", options="hidepid=2")
    os.chdir(here)
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))
    os.umask(0o077)
    os.execvp(command[0], command)


main(*sys.argv[1:])
