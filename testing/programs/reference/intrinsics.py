"""Statements below the level of tiles: pointers, asynchronous copies and TVM's all-reduce."""

import numpy as np

from .expressions import element, evaluate, kind_of, name_of
from .frames import agreed
from .numbers import Undefined, quantum, require_exact_sum

_COMBINERS = {"Add": np.add, "Max": np.maximum, "Min": np.minimum}


def bind_pointer(bind, frame, lanes):
    """Gives a name to another pointer, or to the address of an element."""
    launch = frame.launch
    if kind_of(bind.value) == "Var":
        launch.memory[bind.var] = launch.memory[bind.value]
    elif name_of(bind.value) == "address_of":
        array, indices = element(bind.value.args[0], frame, lanes)
        _, places = array.locate([agreed(index, "an address") for index in indices], 1)
        launch.memory[bind.var] = array.storage, int(places[0]) * array.itemsize
    else:
        raise NotImplementedError(f"the reference has no pointer from {bind.value.op.name}")
    launch.arrays = {b: array for b, array in launch.arrays.items() if not b.data.same_as(bind.var)}


def copy_async(call, frame, lanes):
    """It is done at once, so the program must wait for it before anything else."""
    target, source = (element(pointer.args[0], frame, lanes) for pointer in call.args[:2])
    for step in range(int(call.args[2])):
        into, out_of = ([*rows, last + step] for _, (*rows, last) in (target, source))
        if not source[0].locate(out_of, len(lanes))[0].all():
            raise Undefined("an asynchronous copy reads beyond a tensor")
        frame.store(target[0], into, lanes, frame.load(source[0], out_of, lanes))


def all_reduce(scope, frame, lanes):
    """Of one value, along the axis of threads that the call names."""
    _, term, _, result, axis = scope.body.value.args
    if len(lanes) != frame.count or len(np.unique(evaluate(axis, frame, lanes))) != frame.count:
        raise Undefined("only some threads take part in an all-reduce")
    values = np.broadcast_to(evaluate(term, frame, lanes), lanes.shape)
    combine = _COMBINERS[kind_of(scope.node.result[0])]
    if combine is np.add:
        require_exact_sum(abs(values).sum(), quantum(values), str(term.dtype))
    frame.store(*element(result, frame, lanes), lanes, combine.reduce(values))
