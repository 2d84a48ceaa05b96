"""Runs a PrimFunc one statement at a time on NumPy, with no code of the compiler's.

- A workgroup runs its statements in order, and all threads finish one before the next starts.
- Each iteration of a `T.Parallel` runs once, and none touches an element that another writes.
  The same holds for the threads of one statement, and for workgroups. Atomics of one kind may meet.
- A store that uses a fragment outside any `T.Parallel`, and on which all threads agree, runs once.
- Arguments that overlap are one memory.
- Beyond the ends of a tensor, reads give zero and writes are dropped.
- A `T.alloc_var` belongs to a thread. A `T.Parallel` may read one that all threads agree on, use it
  as a temporary, or add to it a partial sum that `T.atomic_add` then gathers.
- So does a `T.alloc_local`, which a `T.Parallel` may use only as a temporary.
- Statements on whole tiles are run by whole waves. Threads are numbered with x the fastest.
- A `T.assume` is true wherever it is reached.
- A constant is the nearest number of its type. Nothing else is rounded and nothing overflows, in
  whichever order a sum is taken.

A program that breaks one of these rules raises `Undefined`.
"""

from .numbers import Undefined, components, numpy_type
from .slices import with_slices_in_place
from .statements import run

__all__ = ["Undefined", "components", "numpy_type", "run", "with_slices_in_place"]
