"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import devsel
from devsel._selector.spelling import BUILT_IN
from devsel.backends._registry import INSTALLED
from support import ROOT

PACKAGE = Path(devsel.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("devsel", "_devsel_hook")
    for path in (PACKAGE.parent / package).rglob("*.py")
}


def imported_by(path):
    """Every module that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_no_module_imports_itself_by_any_way_round():
    graph = {name: set(imported_by(path)) & MODULES.keys() for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises, naming the cycle.
    assert order.index("devsel._device") < order.index("devsel._api")


def test_no_private_module_of_python_is_imported():
    imported = {name for path in MODULES.values() for name in imported_by(path)}
    assert {name for name in imported & sys.stdlib_module_names if name[0] == "_"} == {"__future__"}


def modules_with(is_sought):
    trees = {name: ast.parse(text) for name, text in SOURCES.items()}
    return sorted(name for name, tree in trees.items() if any(map(is_sought, ast.walk(tree))))


def test_at_most_ten_modules_lie_at_the_top():
    assert 0 < len(list(PACKAGE.glob("*.py"))) <= 10


def test_at_most_twenty_lines_waive_the_rule_on_private_members():
    assert sum(text.count("SLF001") for text in SOURCES.values()) <= 20


def test_only_the_backends_and_the_words_of_selectors_name_a_vendor():
    backends = [INSTALLED[name] for name in BUILT_IN if name != "cpu"]
    words = {word for backend in backends for word in (backend.name, *backend.variables)}
    found = modules_with(lambda node: isinstance(node, ast.Constant) and node.value in words)
    others = [name for name in found if not name.startswith(("backends/", "testing/"))]
    assert others == ["_selector/spelling.py"]


def test_the_product_knows_nothing_of_the_made_up_machine():
    def names_it(node):
        return isinstance(node, ast.Constant) and "testing" in str(node.value).lower()

    assert [name for name in modules_with(names_it) if "testing/" not in name] == ["__init__.py"]


def test_only_commit_and_a_probes_own_process_write_the_environment():
    def writes(node):
        is_store = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_call = isinstance(node, ast.Attribute) and node.attr in ("pop", "update", "setdefault")
        if isinstance(node, ast.Attribute) and ast.unparse(node) == "guard.write_unjudged":
            return True
        return (is_store or is_call) and ast.unparse(node.value) == "os.environ"

    assert [name for name in modules_with(writes) if "probe" not in name] == ["_process/state.py"]


def test_the_architecture_page_lists_every_private_variable():
    texts = (path.read_text("utf-8") for path in MODULES.values())
    used = {name for text in texts for name in re.findall(r"_DEVSEL_[A-Z]+", text)}
    listed = re.findall(
        r"^\| `(_DEVSEL_\w+)`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(used)
