"""The simulator's files import in the order that its docstring gives, with no cycle."""

import ast
import graphlib
import re
from pathlib import Path

from tilelang_mfma import sim

ROOT = Path(sim.__file__).parent
ORDER = re.findall(r"`(\w+)`", sim.__doc__.partition("in this order")[2])
MODULES = {
    ".".join((sim.__name__, *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in ROOT.rglob("*.py")
}


def imports(module):
    """The simulator's modules that this one imports, within functions too."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module])):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def rank(module):
    return len(ORDER) if module == sim.__name__ else ORDER.index(module.split(".")[2])


def test_the_docstring_lists_every_part_once():
    assert sorted(ORDER) == sorted({name.split(".")[2] for name in MODULES.keys() - {sim.__name__}})


def test_each_part_imports_only_from_those_before_it():
    assert [(a, b) for a in MODULES for b in imports(a) if rank(b) > rank(a)] == []


def test_the_files_of_a_part_have_an_order_too():
    sorter = graphlib.TopologicalSorter({module: imports(module) for module in MODULES})
    assert set(sorter.static_order()) == set(MODULES)  # A cycle raises.


def test_no_import_is_for_types_alone():
    assert [module for module, text in MODULES.items() if "TYPE_CHECKING" in text] == []
