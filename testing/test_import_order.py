"""The packages import in the order that `docs/architecture.md` lists them in."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "tilelang_mfma"
TABLE = (
    (ROOT / "docs/architecture.md").read_text("utf-8").split("## The packages")[1].split("##")[0]
)
ORDER = re.findall(r"^\| `(\w+)(?:\.py|/)` \|", TABLE, re.MULTILINE)


def imports(part):
    """Every module or name that the part imports, also within functions, with the file."""
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                package = ".".join(path.parent.relative_to(ROOT).parts)
                prefix = resolve_name("." * node.level + (node.module or ""), package) + "."
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((path.name, (prefix + name.name).split(".")) for name in node.names)


def parts_used_by(part):
    return {name[1] for _, name in imports(part) if name[0] == PACKAGE.name and name[1:]} - {part}


def test_every_part_is_listed():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert sorted(ORDER) == sorted(name.removesuffix(".py") for name in parts - {"__init__.py"})


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_from_those_above(part):
    assert parts_used_by(part) <= set(ORDER[: ORDER.index(part)])


@pytest.mark.parametrize("part", ["toolchain", "sim"])
def test_machine_code_is_built_and_run_with_no_help_from_the_compiler(part):
    assert parts_used_by(part) <= {"arch", "forks", "snapshot"}


@pytest.mark.parametrize(("part", "files"), [("layout", {"tir.py"}), ("schedule", set())])
def test_index_algebra_and_schedules_know_no_tir(part, files):
    assert {file for file, name in imports(part) if name[0] in ("tvm", "tilelang")} == files
