"""The operators on DTensors, and a patched model under tensor parallelism and FSDP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

RANKS = Path(__file__).with_name("ranks.py")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no distributed")
def test_on_gloo_ranks(tmp_path):
    """The ranks meet through a file and the loopback interface, and use the simulator."""
    local = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    command, environment = [sys.executable, RANKS, tmp_path], os.environ | local
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("operators passed") == 2
