"""`--shard`, on a small suite of its own."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

CASES = {"test_a.py": 27, "test_b.py": 1, "test_c.py": 13}
TESTS = [f"{file}::test_case[{case}]" for file, count in CASES.items() for case in range(count)]


@pytest.fixture
def run(tmp_path):
    for file, count in CASES.items():
        (tmp_path / file).write_text(
            f"import pytest\n@pytest.mark.parametrize('case', range({count}))\n"
            "def test_case(case): pass\n"
        )
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_ADDOPTS": "-p shards -p xdist.plugin -q -rp --color=no",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    return sorted(line.split()[1] for line in lines if line.startswith("PASSED "))


def test_shards_cover_each_test_once_and_share_out_every_file(run):
    shards = [passed(run("--shard", f"{index}/8")) for index in range(1, 9)]
    assert Counter(test for shard in shards for test in shard) == Counter(TESTS)
    for prefix in ("", *CASES):
        sizes = [sum(test.startswith(prefix) for test in shard) for shard in shards]
        assert max(sizes) - min(sizes) <= 1


def test_a_shard_is_the_same_under_xdist_and_in_any_order_of_files(run):
    assert passed(run("--shard=3/8", "-n2", *reversed(CASES))) == passed(run("--shard=3/8"))


def test_shards_divide_what_is_left_after_selection(run):
    assert passed(run("--shard=1/8", "-k", "test_b")) == ["test_b.py::test_case[0]"]


@pytest.mark.parametrize("shard", ["0/8", "9/8", "3"])
def test_a_shard_that_does_not_exist_is_refused(run, shard):
    result = run("--shard", shard)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"'{shard}' is not I/N" in result.stderr
