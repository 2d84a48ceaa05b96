"""The value of an expression in each running lane."""

from math import prod

import numpy as np

from .frames import Threads
from .memory import ADD, MAX, MIN, Array
from .numbers import Undefined, components, exactly, is_float, nearest, numpy_type, widened

_OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Mod": np.fmod,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_FUNCTIONS = {
    "fabs": np.abs,
    "exp2": np.exp2,
    "floor": np.floor,
    "ceil": np.ceil,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
_ATOMICS = {
    "atomic_add_elem_op": ADD,
    "atomic_add_ret_elem_op": ADD,
    "atomic_max_elem_op": MAX,
    "atomic_min_elem_op": MIN,
}


def kind_of(node):
    return type(node).__name__


def name_of(call):
    return call.op.name.rpartition(".")[2]


def is_variable(node):
    """Whether this is a load or a store of a `T.alloc_var`."""
    return kind_of(node) in ("BufferLoad", "BufferStore") and node.buffer.scope() == "local.var"


def shape_of(buffer, frame):
    return tuple(int(np.ravel(evaluate(n, frame, np.arange(1)))[0]) for n in buffer.shape)


def array_of(buffer, frame):
    if buffer.scope() == "local":
        return frame.local(buffer)
    arrays = frame.launch.arrays
    if buffer not in arrays:
        storage, first_byte = frame.launch.memory[buffer.data]
        arrays[buffer] = Array(storage, shape_of(buffer, frame), str(buffer.dtype), first_byte)
    return arrays[buffer]


def elements(access, frame, lanes):
    """The array of a load or a store, and the subscripts of each component that it moves."""
    array = array_of(access.buffer, frame)
    *rows, last = (evaluate(index, frame, lanes) for index in access.indices)
    if array.storage.scope == "local":
        rows.insert(0, lanes)
    columns = last if np.ndim(last) == 2 else [last]
    return array, [[*rows, column, *part] for column in columns for part in np.ndindex(array.width)]


def element(access, frame, lanes):
    """The array and the subscripts of a scalar."""
    array, (indices,) = elements(access, frame, lanes)
    return array, indices


def as_rows(value, lanes):
    """A row for each component of a vector, or one for a scalar."""
    value = np.atleast_2d(value)
    return np.broadcast_to(value, (len(value), len(lanes)))


def _from_rows(rows):
    return np.stack(rows) if len(rows) > 1 else rows[0]


def evaluate(node, frame, lanes):
    kind, (dtype, width) = kind_of(node), components(str(node.dtype))
    match kind:
        case "IntImm":
            return exactly(node.value, dtype)
        case "FloatImm":
            return nearest(node.value, dtype)
        case "Broadcast":
            return as_rows(evaluate(node.value, frame, lanes), lanes).repeat(*width, axis=0)
        case "Ramp":
            base, stride = (evaluate(part, frame, lanes) for part in (node.base, node.stride))
            return as_rows(exactly(base + stride * np.arange(*width)[:, None], dtype), lanes)
        case "Shuffle":
            rows = [row for v in node.vectors for row in as_rows(evaluate(v, frame, lanes), lanes)]
            return _from_rows([rows[int(index)] for index in node.indices])
        case "Var" | "SizeVar" if node in frame.deferred:
            return evaluate(frame.deferred[node], frame, lanes)
        case "Var" | "SizeVar":
            return frame.value(node, lanes)
        case "BufferLoad" if is_variable(node):
            return frame.get(node.buffer, lanes)
        case "BufferLoad":
            array, parts = elements(node, frame, lanes)
            return _from_rows([frame.load(array, indices, lanes) for indices in parts])
        case "Cast":
            return exactly(evaluate(node.value, frame, lanes), dtype)
        case "Not":
            return ~evaluate(node.a, frame, lanes)
        case "And":
            return _choose(node.a, node.b, False, dtype, frame, lanes)
        case "Or":
            return _choose(node.a, True, node.b, dtype, frame, lanes)
        case "Select":
            parts = node.condition, node.true_value, node.false_value
            return np.where(*(evaluate(part, frame, lanes) for part in parts))
        case "Call":
            return _call(node, dtype, frame, lanes)
    if kind != "Div" and kind not in _OPERATORS:
        raise NotImplementedError(f"the reference has no {kind}")
    a, b = evaluate(node.a, frame, lanes), evaluate(node.b, frame, lanes)
    if kind.endswith(("Div", "Mod")) and np.any(b == 0):
        raise Undefined("a division by zero")
    may_wrap = dtype.endswith("int64") and kind in ("Add", "Sub", "Mul")
    if may_wrap and np.any(abs(_OPERATORS[kind](a * 1.0, b * 1.0)) >= 2.0**63):
        raise Undefined(f"a value does not fit {dtype}")
    if kind == "Div":
        return exactly(a / b if is_float(dtype) else (a - np.fmod(a, b)) // b, dtype)
    return exactly(_OPERATORS[kind](a, b), dtype)


def split(condition, frame, lanes):
    """A mask of the lanes where the condition holds."""
    return np.broadcast_to(evaluate(condition, frame, lanes) != 0, lanes.shape)


def _choose(condition, yes, no, dtype, frame, lanes):
    """Each lane evaluates only the side that it takes."""
    taken, values = split(condition, frame, lanes), widened(np.zeros(len(lanes)), dtype)
    for mask, side in ((taken, yes), (~taken, no)):
        if mask.any():
            values[mask] = side if isinstance(side, bool) else evaluate(side, frame, lanes[mask])
    return values


def _call(call, dtype, frame, lanes):
    name = name_of(call)
    if name == "if_then_else":
        return _choose(*call.args, dtype, frame, lanes)
    if name == "infinity":
        return np.float64(np.inf)
    if name == "launch_thread_idx":
        axis, counts = int(call.args[0]), frame.launch.threads
        return (frame.first + lanes) // prod(counts[:axis]) % prod(counts[axis : axis + 1])
    if name == "large_uint_imm":
        low, high = map(int, call.args)
        return np.uint64(high << 32 | low)
    if name == "reinterpret":
        source = call.args[0]
        stored = np.asarray(evaluate(source, frame, lanes)).astype(numpy_type(str(source.dtype)))
        return widened(stored.view(numpy_type(dtype)), dtype)
    if name in _ATOMICS:
        return _atomic(call, frame, lanes)
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"the reference has no {call.op.name}")
    return exactly(_FUNCTIONS[name](*(evaluate(arg, frame, lanes) for arg in call.args)), dtype)


def _atomic(call, frame, lanes):
    name, term = name_of(call), call.args[1]
    array, indices = element(call.args[0].args[0], frame, lanes)
    gathers = name == "atomic_add_elem_op" and isinstance(frame, Threads) and is_variable(term)
    if gathers and term.buffer in frame.partial and all(np.ptp(index) == 0 for index in indices):
        values = frame.shares(term.buffer, lanes)
    else:
        values = evaluate(term, frame, lanes)
    frame.launch.saw_order |= "_ret_" in name
    return frame.atomic(_ATOMICS[name], array, indices, lanes, values)
