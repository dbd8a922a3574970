"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import re
from pathlib import Path

import devsel
from devsel.backends import _registry
from support import ROOT

PACKAGE = Path(devsel.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
}


def modules_with(is_sought):
    trees = {name: ast.parse(text) for name, text in SOURCES.items()}
    return sorted(name for name, tree in trees.items() if any(map(is_sought, ast.walk(tree))))


def test_at_most_ten_modules_lie_at_the_top():
    assert 0 < len(list(PACKAGE.glob("*.py"))) <= 10


def test_at_most_twenty_lines_waive_the_rule_on_private_members():
    assert sum(text.count("SLF001") for text in SOURCES.values()) <= 20


def test_only_the_backends_and_the_reader_of_sycl_ls_name_a_vendor():
    backends = [_registry.get(name) for name in _registry.BUILT_IN if name != "cpu"]
    words = {word for backend in backends for word in (backend.name, *backend.variables)}
    found = modules_with(lambda node: isinstance(node, ast.Constant) and node.value in words)
    assert [name for name in found if not name.startswith("backends/")] == ["_selector/sycl_ls.py"]


def test_only_commit_and_a_probes_own_process_write_the_environment():
    def writes(node):
        is_store = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_call = isinstance(node, ast.Attribute) and node.attr in ("pop", "update", "setdefault")
        if isinstance(node, ast.Attribute) and ast.unparse(node) == "_devsel_guard.commit":
            return True
        return (is_store or is_call) and ast.unparse(node.value) == "os.environ"

    assert [name for name in modules_with(writes) if "probe" not in name] == ["_process/state.py"]


def test_the_architecture_page_lists_every_private_variable():
    used = {name for text in SOURCES.values() for name in re.findall(r"_DEVSEL_[A-Z]+", text)}
    listed = re.findall(
        r"^\| `(_DEVSEL_\w+)`", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(used)
