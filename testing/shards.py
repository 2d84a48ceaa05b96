"""A pytest plugin: `--shard 3/8` runs the third eighth of the selected tests.

Tests are sorted by name and dealt out like cards. The cases of one test cost much the same and are
neighbours in that order, so the shards take similar times with no table of durations to keep.
"""

import argparse
import re

import pytest


def _parse(text):
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with 1 <= I <= N, such as 3/8")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--shard", type=_parse, metavar="I/N", help="run the I-th of N equal parts")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--shard"):
        index, count = shard
        ours = set(sorted(items, key=lambda item: item.nodeid)[index - 1 :: count])
        config.hook.pytest_deselected(items=[item for item in items if item not in ours])
        items[:] = [item for item in items if item in ours]
