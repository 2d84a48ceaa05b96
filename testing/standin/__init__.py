"""A stand-in for an AMD GPU: TileLang's real launcher runs, and its launches go to the simulator.

Tensors on the CPU count as those of device 0, and `"cuda"` means the CPU, unless a test asks for
`several_devices()`.
"""

import functools


@functools.cache
def install():
    """For the rest of the process. It changes nothing until the result's `present()` is entered."""
    from standin.machine import Machine

    return Machine()
