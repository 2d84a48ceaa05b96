"""Every test runs under `enable()`, with a cache of its own, on the device given by `--device`.

Each stage of every kernel that a test lowers is verified.
Nothing here imports torch or TileLang before `pytest_configure`: both read the environment once.
"""

import contextlib
import gc
import os
import shutil
import tempfile

import pytest

pytest_plugins = ["shards"]

OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
"""With Python's 700, collecting garbage took 21 s of the attention tutorial's test, and now takes
2 s. A trace is many small objects, and each full collection also walks all of torch."""


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("sim", "standin", "gpu"),
        default="sim",
        help="gpu: run kernels for the local AMD GPU's chip on it. standin: run every kernel "
        "through TileLang's launcher, and a stand-in for HIP that ends in the simulator",
    )


def pytest_configure(config):
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    cache = tempfile.mkdtemp(prefix="tilelang-mfma tests ")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["TILELANG_CACHE_DIR"] = cache
    os.environ["TILELANG_PRINT_ON_COMPILATION"] = "0"
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ[f"{library}_NUM_THREADS"] = "1"

    on_gpu = config.getoption("--device") == "gpu"
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = "-1"

    import torch

    import tilelang_mfma

    torch.set_num_threads(1)
    tilelang_mfma.enable()
    _verify_every_stage(config)
    if on_gpu:
        _use_gpu()
    if config.getoption("--device") == "standin":
        import standin

        present = standin.install().present()
        present.__enter__()
        config.add_cleanup(lambda: present.__exit__(None, None, None))


def pytest_runtest_logfinish():
    gc.collect(1)  # Frees the test's cycles, and their tensors, without walking older objects.


def _verify_every_stage(config):
    from tilelang_mfma.seams.stages import watching
    from tilelang_mfma.tools.stages import verify

    stack = contextlib.ExitStack()
    stack.enter_context(watching(verify))
    config.add_cleanup(stack.close)


def _use_gpu():
    import tilelang
    import torch

    from tilelang_mfma.runtime import devices

    if not devices.local_chips():
        raise pytest.UsageError("--device=gpu needs an AMD GPU and a ROCm build of torch")

    call = tilelang.JITKernel.__call__

    def call_with_cpu_tensors(kernel, *inputs):
        """Lets a test that keeps its tensors on the CPU run its kernel on the GPU."""
        places = {value.device.type for value in inputs if isinstance(value, torch.Tensor)}
        if kernel.execution_backend == "simulator" or places - {"cpu"}:
            return call(kernel, *inputs)
        with devices.staged(inputs, "cuda") as moved:
            result = call(kernel, *moved)
        return result.cpu() if isinstance(result, torch.Tensor) else [t.cpu() for t in result]

    tilelang.JITKernel.__call__ = call_with_cpu_tensors


@pytest.fixture(scope="session")
def device(request):
    """Where tensors go."""
    return "cuda" if request.config.getoption("--device") == "gpu" else "cpu"


@pytest.fixture
def gpu(request):
    """The stand-in's machine, for a test of the way to a GPU. HIP's own cannot be loaded too."""
    import standin
    import torch

    if request.config.getoption("--device") != "standin" and torch.version.hip:
        pytest.skip("this torch has loaded the real HIP runtime")
    with standin.install().present() as machine:
        machine.hip.calls.clear()
        machine.hip.launches.clear()
        machine.exported.clear()
        yield machine


@pytest.fixture(autouse=True)
def _enabled_and_seeded():
    """Whatever state the previous test left, and the same random tensors in any order of tests."""
    import torch

    import tilelang_mfma

    tilelang_mfma.enable()
    torch.manual_seed(0)


@pytest.fixture
def as_chip(chip, _enabled_and_seeded):
    import tilelang_mfma

    tilelang_mfma.enable(chip)
