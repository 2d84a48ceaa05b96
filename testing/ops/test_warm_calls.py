"""A warm call repeats a recording, and nobody can tell."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import weakref

import pytest
import tilelang.language as T
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import tilelang_mfma
from tilelang_mfma.ops import launching, warm_calls
from tilelang_mfma.ops.registration import operator

WARM = 2
"""The calls of a form that run as written."""


def counted(function):
    @functools.wraps(function)
    def counting(*args, **kwargs):
        wrapped.runs += 1
        return function(*args, **kwargs)

    wrapped = warm_calls.recorded(counting)
    wrapped.runs = 0
    return wrapped


def warmed(function, *args, **kwargs):
    function = counted(function)
    for _ in range(WARM + 1):
        function(*args, **kwargs)
    assert function.runs == WARM
    return function


def scaled_sum():
    rows = T.dynamic("rows")
    matrix = functools.partial(T.Tensor, (rows, 8), "float32")

    @T.prim_func
    def scaled_sum(A: matrix(), B: matrix(), factor: T.float32, C: matrix()):
        with T.Kernel(rows, threads=64) as i:
            for j in T.Parallel(8):
                C[i, j] = A[i, j] + factor * B[i, j]

    return scaled_sum


@operator("test_sum", "the sum", lambda a, b, factor: a.new_empty(a.shape))
def _sum(a: torch.Tensor, b: torch.Tensor, factor: float) -> torch.Tensor:
    launching.preset(c := a.new_empty(a.shape), 0)
    launching.launch(scaled_sum, (), a.contiguous(), b.contiguous(), factor, c[:])
    return c


def _product_backward(ctx, _, dy):
    a, b = ctx.saved_tensors
    return dy * b, dy * a, None


@operator("test_product", "it", lambda a, *_: (a, a), _product_backward, lambda c, i, o: i[:2])
def _product(
    a: torch.Tensor, b: torch.Tensor, others: list[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    return -others[0], a * b


def add(a, b, *, factor=1.0):
    """Views, with and without an offset, a copy where needed, and a launch."""
    return _sum(a.reshape(-1, 8)[1:], b.reshape(-1, 8)[:-1], factor).T


def expected(a, b, factor=1.0):
    return (a.reshape(-1, 8)[1:] + factor * b.reshape(-1, 8)[:-1]).T


def whole(*shape):
    return torch.randint(100, shape).float()


@pytest.fixture(params=["simulator", "launcher"])
def _each_way(request, monkeypatch):
    if request.param == "launcher":
        request.getfixturevalue("gpu")
        monkeypatch.setattr(launching, "compiled", _compiled_for_gpu)


_compiled_for_gpu = functools.cache(launching.compiled.__wrapped__)


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_each_form_has_its_own_recording(mode):
    forms = [
        lambda: (whole(2, 2, 8), whole(4, 8), 1.0),
        lambda: (whole(2, 2, 8), whole(4, 8), 2.0),
        lambda: (whole(3, 8), whole(3, 8), 2.0),
        lambda: (whole(8, 3).T, whole(3, 8), 2.0),
        lambda: (*whole(int(torch.randint(2, 9, ())), 3, 8)[-2:], 3.0),
        lambda: (*[whole(3, 8)] * 2, 4.0),
        lambda: (whole(3, 8), whole(3, 8), 4.0),
    ]
    function, results = counted(add), []
    with mode():
        for make in forms:
            for _ in range(WARM + 2):
                a, b, factor = make()
                results.append((function(a, b, factor=factor), expected(a, b, factor)))
    assert all(torch.equal(*pair) for pair in results)
    assert function.runs == WARM * len(forms)


@pytest.mark.usefixtures("_each_way")
def test_workspaces_stay_apart():
    def chain(a):
        unused, first, (second, third) = (a.new_empty(*n, 3, 8) for n in ((), (), (2,)))
        for x, y, result in (a, a, first), (first, a, third), (third, first, second):
            launching.launch(scaled_sum, (), x, y, 1.0, result)
        launching.launch(scaled_sum, (), second, third, 10.0, result := torch.empty_like(unused))
        return result

    assert torch.equal(warmed(chain, whole(3, 8))(a := whole(3, 8)), 35 * a)


@dataclasses.dataclass
class Pair:
    numbers: torch.Tensor
    name: str

    def contents(self):
        return self.name, [self.numbers]


def test_torchs_operators_and_objects_in_and_out():
    def function(pair, others):
        ranked, order = torch.cat([pair.numbers, *others]).sort()
        ranked[1:3].fill_(len(pair.name))
        return Pair(ranked.view(torch.int32), pair.name), [
            order[::2],
            order.view(torch.int32),
            None,
        ]

    warm = warmed(function, Pair(whole(4), "a"), [whole(2)])
    for name in ("a", "bb"):
        given = Pair(whole(4), name), [whole(2)]
        (found, rest), (right, right_rest) = warm(*given), function(*given)
        torch.testing.assert_close((found.numbers, rest), (right.numbers, right_rest))
        assert found.name == name
    assert warm.runs == WARM + 1


def test_a_result_that_was_no_view_can_be_updated_with_gradients():
    def function(x):
        return torch.ops.aten._unsafe_view(x + 1, (2, 2))

    with torch.no_grad():
        result = warmed(function, x := whole(4))(x)
    result += (other := whole(2, 2).requires_grad_())
    assert torch.equal(result, function(x) + other) and result.requires_grad


@pytest.mark.parametrize("keeping", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_call_that_needs_a_gradient_is_repeated_with_its_graph(keeping):
    def function(x, w):
        return _product(x[1:].T.double(), w.detach() + w, [x.detach()[0]])[1][::2] * 2

    def written(x, w):
        return (x[1:].T.double() * (w.detach() + w))[::2] * 2

    warm = counted(function)
    for needs in [(True, True)] * (WARM + 2) + [(False, True)] * (WARM + 2):
        given = [whole(*shape).requires_grad_(n) for shape, n in zip([(3, 4), (4, 2)], needs)]  # noqa: B905
        with keeping():
            results = warm(*given), written(*given)
        wanted = [x for x in given if x.requires_grad]
        found, right = (torch.autograd.grad(y.square().sum(), wanted) for y in results)
        torch.testing.assert_close((results[0], found), (results[1], right))
    assert warm.runs == 2 * WARM
    with torch.no_grad():
        assert not warm(*given).requires_grad


def test_a_recording_of_one_tensor_given_twice_suits_no_other_call():
    function = warmed(torch.sub, *[whole(4)] * 2)
    assert torch.equal(function(a := whole(4), b := whole(4)), a - b)


def test_what_a_recording_would_get_wrong_runs_as_written():
    outer = [whole(1)]
    for function in (lambda x: x * x.sum().item(), lambda x: x + outer[0], lambda x: {"x": -x}):
        warm = counted(function)
        for _ in range(WARM + 1):
            outer[0], x = whole(1), whole(3)
            torch.testing.assert_close(warm(x), function(x))
        assert warm.runs == WARM + 1


@pytest.mark.parametrize(
    "other",
    [
        lambda x: (x.double(), 1),
        lambda x: (x, 1.0),
        lambda x: (x, True),
        lambda x: (x, object()),
        lambda x: (x.to("meta"), 1),
        lambda x: (x.to_sparse(), 1),
        lambda x: (torch._neg_view(x), 1),
        lambda x: (whole(5)[1:], 1),
        lambda x: (x.as_subclass(type("Mine", (torch.Tensor,), {})), 1),
        lambda x: (x.clone().requires_grad_(), 1),
    ],
)
def test_another_argument_meets_the_checks(other):
    function = warmed(lambda x, n: x.clone(), x := whole(4), 1)
    function(*other(x))
    assert function.runs == WARM + 1


def test_a_refusal_is_never_remembered_as_a_pass():
    def refuse(x):
        raise ValueError("no")

    function = counted(refuse)
    for _ in range(WARM + 1):
        with pytest.raises(ValueError, match="no"):
            function(whole(1))


@pytest.mark.parametrize(
    "observer",
    [
        BaseTorchFunctionMode,
        lambda: FlopCounterMode(display=False),
        torch.autograd.profiler.profile,
        torch.autograd.forward_ad.dual_level,
        lambda: torch.autocast("cpu"),
    ],
)
def test_an_observer_sees_the_call(observer):
    function = warmed(torch.neg, x := whole(4))
    with observer():
        function(x)
    assert function.runs == WARM + 1


def test_the_chip_is_followed(monkeypatch):
    monkeypatch.setattr("tilelang_mfma.runtime.targets.served_chips", tuple)
    monkeypatch.setattr("tilelang_mfma.runtime.targets.local_product", lambda chip: None)
    function = warmed(lambda x: x.new_empty(launching.arch_for(x).compute_units), x := whole(1))
    tilelang_mfma.enable("gfx950")
    assert len(function(x)) == 256
    tilelang_mfma.enable("gfx942", compute_units=80)
    assert len(function(x)) == 80


def test_call_of_holds_a_warm_call_back():
    function = warmed(add, *(given := [whole(3, 8), whole(3, 8)]))
    _, (a, _, factor, _) = launching.call_of(function, given)
    assert torch.equal(a, given[0][1:]) and factor == 1


def test_a_warm_call_goes_to_the_current_stream_and_can_be_captured(gpu, monkeypatch):
    monkeypatch.setattr(launching, "compiled", _compiled_for_gpu)
    function, given = warmed(add, whole(3, 8), whole(3, 8)), whole(2, 3, 8)
    with gpu.stream(0xA0), gpu.capture() as graph:
        result = function(*given)
    (launch,) = graph
    launch.run()
    assert launch.stream == 0xA0 and function.runs == WARM
    assert torch.equal(result, expected(*given))


@pytest.mark.usefixtures("_each_way")
def test_no_argument_is_kept_or_locked():
    warmed(add, a := whole(3, 8), whole(3, 8))
    a.untyped_storage().resize_(0)  # As FSDP frees a weight.
    storage = weakref.ref(a.untyped_storage())
    del a
    gc.collect()
    assert storage() is None


def test_threads_share_recordings():
    function, inputs = counted(add), whole(16, 2, 3, 8)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: function(*pair), inputs))
    assert all(map(torch.equal, results, (expected(*pair) for pair in inputs)))
    assert function.runs < len(inputs)
