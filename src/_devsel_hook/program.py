"""The program that Python is about to run, as far as the start-up hook can tell."""

from __future__ import annotations

import os
import site
import sys

# These use no device, and have to work under a bad DEVSEL and with a broken devsel, to mend those.
_DEVICELESS = (
    "pip",
    "ensurepip",
    "venv",
    "virtualenv",
    "json.tool",
    "platform",
    "site",
    "sysconfig",
)
# These use none either, unless they are told to `run` a program.
_MANAGERS = ("conda", "pdm", "poetry", "uv")
_FOLDERS_OF_COMMANDS = ("bin", "condabin", "Scripts")

# How tools ask an interpreter about itself: with a script of their own, or with a line after -c.
_QUESTION_FOLDERS = ("python_discovery", "virtualenv/discovery", "pdm/models/in_process")
_QUESTION_WORDS = ("platform", "sysconfig", "sys.executable", "sys.path", "prefix", "sys.version")
_QUESTION_IMPORTS = {"json", "platform", "site", "struct", "sys", "sysconfig"}
_ISOLATED_IMPORTS = {"importlib.util", "os", "pathlib"}  # poetry needs these, and asks with -I.
_UV_QUESTION = "python.get_interpreter_info"


def is_deviceless_tool() -> bool:
    return _is_tool_among(_DEVICELESS)


def only_passes_devsel_on() -> bool:
    """Whether it is a tool that manages environments, or such a tool's question."""
    return (_is_tool_among(_MANAGERS) and "run" not in sys.argv) or _is_asked_about_itself()


def is_resource_tracker() -> bool:
    """multiprocessing's or loky's, which lives for as long as the program that has started it."""
    return (
        _script() == "-c" and ".resource_tracker import main" in getattr(sys, "orig_argv", [""])[-1]
    )


def is_devsels_command() -> bool:
    """Whether it is `devsel` or `python -m devsel`."""
    if os.path.basename(_script()) not in ("devsel", "devsel.exe"):
        return _module() == "devsel"
    # A user's own script may have that name. Only an installer's names the command's entry point.
    return b"devsel._cli" in _read(_script())


def folders_still_to_come() -> list[str]:
    """Those that `site` has yet to put on `sys.path`."""
    if b"include-system-site-packages=false" in _read(sys.prefix, "pyvenv.cfg").replace(b" ", b""):
        return []
    user = [] if sys.flags.no_user_site else [site.getusersitepackages()]
    folders = [*user, *site.getsitepackages([sys.base_prefix])]
    return [folder for folder in folders if folder not in sys.path]


def make_way(modules_before: set[str]) -> None:
    """Forget the modules that the hook has imported, if the program has its own of those names.

    Python puts the program's folder first on `sys.path` only after the hook has run.
    """
    new = [name for name in sys.modules if name not in modules_before and "devsel" not in name]
    for folder in _programs_folder() if set(new) - {"__future__", "atexit"} else ():
        alike = {entry.partition(".")[0] for entry in _entries(folder)}.intersection(new)
        own = {name for name in alike if _find(name, [folder])}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]


def _is_tool_among(tools: tuple[str, ...]) -> bool:
    """A user's own script or module may have a tool's name, so the tool's code has to be found."""
    if name := _module():
        return name in tools and _is_installed(name.partition(".")[0], _programs_folder())
    script = _script()
    name = os.path.basename(script).removesuffix(".exe").rstrip("0123456789.")
    if name not in tools or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    folder = os.path.basename(os.path.dirname(os.path.realpath(script)))
    return folder in _FOLDERS_OF_COMMANDS and _is_installed(name, [])


def _is_installed(package: str, first_folders: list[str]) -> bool:
    """Whether importing `package` would give the standard library's, or an installer's."""
    still_to_come = [site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])]
    for folder in (*first_folders, *sys.path, *still_to_come):
        if _find(package, [folder]):
            return folder == os.path.dirname(os.__file__) or _has_record_of(package, folder)
    return package in sys.stdlib_module_names  # It lies in an archive, or in Python itself.


def _has_record_of(package: str, folder: str) -> bool:
    """Whether an installer has put the package into this folder."""
    names = _entries(folder)
    return any(name.lower().startswith(f"{package}-") and name.endswith("-info") for name in names)


def _is_asked_about_itself() -> bool:
    """If such a question fails, uv and others go on to another Python, which may lack devsel."""
    if _script() != "-c":
        folder = os.path.dirname(_script()).replace(os.sep, "/")
        return any(
            _has_record_of(inside.partition("/")[0], folder.removesuffix(inside))
            for inside in _QUESTION_FOLDERS
            if folder.endswith(f"/{inside}")
        )
    code = sys.orig_argv[-len(sys.argv)]
    if _UV_QUESTION in code:
        return True
    if not any(word in code for word in _QUESTION_WORDS):
        return False
    import ast

    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return False
    imports = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    imports |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    harmless = _QUESTION_IMPORTS | (_ISOLATED_IMPORTS if sys.flags.isolated else set())
    return bool(imports) and imports <= harmless and names.isdisjoint(("exec", "__import__"))


def _programs_folder() -> list[str]:
    """What Python will put first on `sys.path`, if anything."""
    script = _script()
    if os.path.isdir(script):
        return [script]
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return []
    return ["" if script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(script))]


def _module() -> str | None:
    """The name after -m. While Python starts, that is only in `orig_argv`."""
    if _script() != "-m":
        return None
    word = sys.orig_argv[-len(sys.argv)]
    return word.partition("m")[2] if word.startswith("-") else word


def _script() -> str:
    return sys.argv[0] if getattr(sys, "argv", None) else ""


def _find(module: str, folders: list[str]) -> bool:
    """A folder without `__init__.py`, such as `venv`, gives way to any other module of its name."""
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec(module, folders)
    return bool(spec and spec.origin)


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder or ".")
    except OSError:
        return []


def _read(*path: str) -> bytes:
    """In lower case."""
    try:
        with open(os.path.join(*path), "rb") as file:
            return file.read().lower()
    except OSError:
        return b""
