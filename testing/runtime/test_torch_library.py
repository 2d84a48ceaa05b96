import pytest
import torch
from runtime_kernels import integers

from examples import torch_library


def test_runs_under_torch_compile(capsys):
    """Inductor would need a C++ compiler for the CPU; this backend traces the same graph."""
    torch_library.main(backend="aot_eager")
    assert capsys.readouterr().out.count("match torch") == 2


def test_operator_obeys_torchs_rules_and_takes_any_strides(device):
    x, weight = integers(64, 9).to(device).T, integers(128, 64).to(device)
    torch.library.opcheck(torch_library.linear, (x, weight))
    assert torch.equal(torch_library.linear(x, weight), x @ weight.T)
    assert torch_library.linear(x[:0], weight).shape == (0, 128)


def test_wrong_tensors_are_named(device):
    weight = integers(128, 64).to(device)
    with pytest.raises(ValueError, match=r"X has dtype torch\.float32"):
        torch_library.linear(weight.float(), weight)
    with pytest.raises(ValueError, match=r"X has shape \(128, 32\)"):
        torch_library.linear(weight[:, :32], weight)
