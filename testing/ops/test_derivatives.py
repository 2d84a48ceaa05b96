"""A derivative is right, or is refused by the operator's name."""

from functools import partial

import pytest
import torch
from ops_kit import assert_near, dense, gradients
from test_as_torch_operators import CASES, Calls
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tilelang_mfma import ops

WITHOUT_GRADIENTS = ["paged_attention", "mla_decode", "chunk_kkt"]


@pytest.fixture(autouse=True)
def _no_torchscript(monkeypatch):
    """A first dual tensor would script torch's decompositions, which fails under the stand-in."""
    monkeypatch.setenv("PYTORCH_JIT", "0")


def of_each_input(name):
    """The operator as a function of each floating-point tensor, and that tensor."""
    operator, inputs = CASES[name]
    given = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs(4)]
    return [
        (lambda y, i=i: operator(*given[:i], y, *given[i + 1 :]), x)
        for i, x in enumerate(given)
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    ]


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_is_refused(name):
    refused = pytest.raises(NotImplementedError, match=r"ops\..* has no forward-mode derivative")
    for function, x in of_each_input(name):
        with refused:
            torch.func.jvp(function, (x,), (x,))
        with refused, forward_ad.dual_level(), torch.no_grad():
            function(forward_ad.make_dual(x, x))


def test_a_tangent_is_found_under_other_transforms():
    ((function, x), *_), one = of_each_input("linear"), torch.ones(())

    def inner_jvp(y):
        return torch.func.jvp(lambda factor: function(y) * factor, (one,), (one,))[1]

    gradient = torch.func.grad(lambda y: function(y).square().sum())
    for transformed in (inner_jvp, gradient, lambda y: torch.vmap(function)(y[None])):
        with pytest.raises(NotImplementedError, match=r"ops\.linear has no forward-mode"):
            torch.func.jvp(transformed, (x,), (x,))
    compiled = torch.compile(lambda y: torch.func.jvp(function, (y,), (y,)), backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"ops\.linear has no forward-mode"):
        compiled(x)
    assert torch.equal(inner_jvp(x), function(x))


def test_a_loader_refuses_a_tangent():
    codes, scales = torch.ones(8, 8).to(torch.float8_e4m3fn), torch.ones(1, 1)
    with pytest.raises(NotImplementedError, match=r"loader .* no forward-mode"):
        torch.func.jvp(lambda s: ops.load_fp8(codes, s).dequantize(), (scales,), (scales,))


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_a_missing_gradient_is_refused(name):
    refused = pytest.raises(NotImplementedError, match=rf"ops\.{name} .*has no derivative")
    for function, x in of_each_input(name):
        result = function(x.clone().requires_grad_())
        with refused:
            result.sum().backward()
    with refused:
        torch.func.vjp(function, x)[1](result.detach())


def test_moe_refuses_a_gradient_for_its_weights():
    for function, weight in of_each_input("moe")[1:4]:
        with pytest.raises(
            NotImplementedError, match=r"ops\.moe has no derivative for its weights"
        ):
            function(weight.requires_grad_()).sum().backward()


def test_attention_has_no_second_derivative():
    function, q = of_each_input("attention")[0]
    (dq,) = torch.autograd.grad(function(q.requires_grad_()).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"backward pass of ops\.attention has no"):
        dq.sum().backward()


@pytest.mark.parametrize("name", ["linear", "attention"])
def test_vmap_gives_each_samples_result_and_gradient(name):
    function, x = of_each_input(name)[0]
    both = x.new_empty_strided((2, *x.shape), (x.numel(), *x.stride()))  # For the same kernels.
    both.copy_(torch.stack([x, -x]))
    for each in (function, torch.func.grad(lambda y: function(y).sum())):
        found = torch.vmap(each, in_dims=1)(both.movedim(0, 1))
        assert torch.equal(found, torch.stack([each(x), each(-x)]))


@pytest.mark.parametrize("name", ["linear", "attention", "moe"])
def test_warm_calls_have_the_torch_operators_gradients(name):
    function, x = of_each_input(name)[0]
    for _ in range(3):
        found = gradients(function, [x := x * 0.75])
    with Calls():
        assert all(map(torch.equal, found, gradients(function, [x])))


@pytest.mark.parametrize("batch", [(), (2, 1, 2)])
def test_a_warm_result_can_be_updated_in_place_and_recomputed(batch):
    def layer(x, w, bias):
        return ops.linear(x, w, bias).relu_()

    for _ in range(4):
        given, wide = zip(*map(dense, [(*batch, 40), (24, 40), (24,)]), strict=True)
        found = gradients(partial(checkpoint, layer, use_reentrant=False), given)
        right = gradients(lambda *inputs: torch.nn.functional.linear(*inputs).relu(), wide)
        for pair in zip(found, right, strict=True):
            assert_near(*pair)


def test_gradients_under_torch_func():
    (x, _), (w, wide) = dense((4, 40)), dense((24, 40))
    assert_near(torch.func.grad(lambda y: ops.linear(y, w).sum())(x), wide.sum(0).expand(4, -1))
    function, q = of_each_input("attention")[0]
    found = torch.func.grad(lambda y: function(y).sum())(q)
    assert torch.equal(found, torch.autograd.grad(function(q.requires_grad_()).sum(), q)[0])
