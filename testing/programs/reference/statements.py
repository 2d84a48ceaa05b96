"""Launches and control flow. Running a statement gives the lanes that go on to the next."""

import itertools
from contextlib import nullcontext
from math import prod

import numpy as np

from . import intrinsics
from .expressions import as_rows, elements, evaluate, is_variable, kind_of, name_of, shape_of, split
from .frames import Iterations, Launch, Threads, Unbound, agreed
from .memory import Array, Storage
from .numbers import Undefined, exactly
from .tiles import run_tile_operation

_PARALLEL, _THREAD_BINDING = 1, 4
_MOST_ITERATIONS = 2000
_WAITS = ("tvm_storage_sync", "ptx_commit_group", "ptx_wait_group")


def run(function, arguments, backward=False, by_rows=False):
    """Changes the arrays among `arguments` as the function would.

    Returns whether an atomic gave back a value. The result may then depend on the order of lanes
    and of workgroups, which `backward` reverses. With `by_rows`, each row of threads runs the
    kernel as a workgroup would.
    """
    launch = Launch(backward)
    for parameter, argument in zip(function.params, arguments, strict=True):
        if parameter in function.buffer_map:
            _bind_tensor(launch, function.buffer_map[parameter], argument)
        else:
            launch.scalars[parameter] = exactly(argument, str(parameter.dtype))

    grid, body = {}, function.body.block.body
    while kind_of(body) == "For" and int(body.kind) == _THREAD_BINDING:
        grid[body.loop_var] = range(int(evaluate(body.extent, Threads(launch, 0, 1), np.arange(1))))
        body = body.body
    launch.threads = tuple(map(int, body.seq[-1].block.annotations["tl.launch_threads"]))
    count = launch.threads[0] if by_rows else prod(launch.threads)
    if by_rows and any("shared" in b.scope() for b in body.seq[-1].block.alloc_buffers):
        raise Undefined("rows of threads that pick their own tiles share one in LDS")

    places = list(itertools.product(range(0, prod(launch.threads), count), *grid.values()))
    with np.errstate(all="ignore"):
        for group, (first, *place) in enumerate(places[::-1] if backward else places):
            threads = Threads(launch, group, count, first)
            threads.values.update(zip(grid, map(np.int64, place), strict=True))
            _execute(body, threads, np.arange(count))
    launch.accesses.require_independence()
    return launch.saw_order


def _bind_tensor(launch, buffer, data):
    """Arguments that are views of one array share a storage."""
    whole = data.base if isinstance(data.base, np.ndarray) else data
    known = (storage for storage, _ in launch.memory.values())
    storage = next((s for s in known if s.bytes.ctypes.data == whole.ctypes.data), None)
    storage = storage or Storage(buffer.name, whole, "global")
    first_byte = data.ctypes.data - whole.ctypes.data
    launch.memory[buffer.data] = storage, first_byte
    launch.arrays[buffer] = Array(storage, data.shape, str(buffer.dtype), first_byte)
    for extent, size in zip(buffer.shape, data.shape, strict=True):
        if kind_of(extent) in ("Var", "SizeVar"):
            launch.scalars[extent] = np.int64(size)


def _execute(node, frame, lanes):
    if not len(lanes):
        return lanes
    match kind_of(node):
        case "SeqStmt":
            for statement in node.seq:
                lanes = _execute(statement, frame, lanes)
        case "SBlockRealize":
            _allocate(node.block.alloc_buffers, frame)
            return _execute(node.block.body, frame, lanes)
        case "AttrStmt" if node.attr_key == "reduce_scope":
            intrinsics.all_reduce(node, frame, lanes)
        case "AttrStmt":
            return _execute(node.body, frame, lanes)
        case "IfThenElse":
            taken = split(node.condition, frame, lanes)
            first, second = _execute(node.then_case, frame, lanes[taken]), lanes[~taken]
            if node.else_case is not None:
                second = _execute(node.else_case, frame, second)
            return np.union1d(first, second)
        case "For" if int(node.kind) == _PARALLEL:
            _parallel(node, frame, lanes)
        case "For":
            _for(node, frame, lanes)
        case "While":
            _repeat(node.body, frame, lanes, lambda _, left: split(node.condition, frame, left))
        case "Evaluate":
            return _evaluate(node.value, frame, lanes)
        case "Bind" if str(node.var.dtype) == "handle":
            intrinsics.bind_pointer(node, frame, lanes)
        case "Bind":
            _bind(node, frame, lanes)
        case "BufferStore":
            with _one_statement(frame):
                _store(node, frame, lanes)
        case other:
            raise NotImplementedError(f"the reference has no {other}")
    return lanes


def _one_statement(frame):
    return frame.independently("threads") if isinstance(frame, Threads) else nullcontext()


def _allocate(buffers, frame):
    launch = frame.launch
    launch.arrays = {key: array for key, array in launch.arrays.items() if array.storage.is_tensor}
    for buffer in buffers:
        shape, dtype = shape_of(buffer, frame), str(buffer.dtype)
        launch.memory[buffer.data] = Storage.of_tile(buffer.name, shape, dtype, buffer.scope()), 0


def _bind(node, frame, lanes):
    frame.deferred.pop(node.var, None)
    try:
        frame.bind(node.var, lanes, evaluate(node.value, frame, lanes))
    except Unbound:
        frame.deferred[node.var] = node.value


def _store(node, frame, lanes):
    buffer, value = node.buffer, node.value
    if not is_variable(node):
        _store_elements(node, frame, lanes)
    elif isinstance(frame, Iterations) and buffer not in frame.variables and _adds(node):
        frame.add_to_sum(buffer, lanes, evaluate(value.b, frame, lanes))
    else:
        frame.set(buffer, lanes, evaluate(value, frame, lanes))


def _store_elements(node, frame, lanes):
    array, parts = elements(node, frame, lanes)
    rows = as_rows(evaluate(node.value, frame, lanes), lanes)
    for indices, values in zip(parts, rows, strict=True):
        frame.store(array, indices, lanes, values)
    uses_fragment = isinstance(frame, Threads) and frame.accesses.touched("local.fragment")
    if uses_fragment and all(np.ptp(each * 1) == 0 for each in itertools.chain(rows, *parts)):
        frame.accesses.forget()  # It counts as one store.


def _adds(store):
    value = store.value
    return kind_of(value) == "Add" and is_variable(value.a) and value.a.buffer.same_as(store.buffer)


def _evaluate(call, frame, lanes):
    if kind_of(call) != "Call" or name_of(call) in _WAITS:
        return lanes
    if name_of(call) == "continue_loop":
        frame.continued.append(lanes)
        return lanes[:0]
    if name_of(call) == "break_loop":
        return lanes[:0]
    if call.op.name.startswith("tl.tileop."):
        _require_threads(frame)
        run_tile_operation(call, frame, lanes)
    elif name_of(call) == "assume":
        if not split(call.args[0], frame, lanes).all():
            raise Undefined("an assumption is false")
    elif name_of(call) == "ptx_cp_async":
        with _one_statement(frame):
            intrinsics.copy_async(call, frame, lanes)
    else:
        with _one_statement(frame):
            evaluate(call, frame, lanes)
    return lanes


def _require_threads(frame):
    if not isinstance(frame, Threads):
        raise Undefined("a statement on whole tiles is inside a T.Parallel")


def _for(loop, frame, lanes):
    start, extent = np.zeros((2, frame.count), np.int64)
    start[lanes] = evaluate(loop.min, frame, lanes)
    extent[lanes] = evaluate(loop.extent, frame, lanes)
    step = 1 if loop.step is None else int(loop.step)

    def begin(iteration, left):
        frame.bind(loop.loop_var, left, start[left] + iteration * step)
        return iteration * step < extent[left]

    _repeat(loop.body, frame, lanes, begin)
    del frame.values[loop.loop_var]


def _repeat(body, frame, lanes, begin):
    """`begin(iteration, lanes)` says which of the lanes still in the loop run that iteration."""
    outer = frame.continued
    for iteration in range(_MOST_ITERATIONS):
        frame.continued = []
        finished = _execute(body, frame, lanes[begin(iteration, lanes)])
        lanes = np.sort(np.concatenate([finished, *frame.continued]))
        if not len(lanes):
            frame.continued = outer
            return
    raise Undefined("a loop does not end")


def _parallel(body, threads, thread_group):
    _require_threads(threads)
    threads.require_whole_waves(thread_group)
    loops = []
    while kind_of(body) == "For" and int(body.kind) == _PARALLEL:
        loops.append(body)
        body = body.body
    shape = [
        max(agreed(evaluate(loop.extent, threads, thread_group), "an extent"), 0) for loop in loops
    ]
    frame, lanes = Iterations(threads, thread_group, prod(shape)), np.arange(prod(shape))
    for loop, index in zip(loops, np.indices(shape), strict=True):
        frame.bind(loop.loop_var, lanes, index.ravel())
    finished = _execute(body, frame, lanes)
    if sum(map(len, [finished, *frame.continued])) < len(lanes):
        raise Undefined("an iteration breaks out of a T.Parallel")
    frame.accesses.require_independence()
