"""Draws a program from a seed: random statements on a pool of tiles, in random control flow.

The generator only tries to keep a program defined. The reference has the last word, and a program
that it rejects is drawn again.
"""

import random

from ..program import Program
from ..reference import Undefined
from . import overlaps
from .control import whole_kernel
from .draft import Draft, Setting

_SETTINGS, _ATTEMPTS = 5, 100


def draw(seed):
    rng = random.Random(seed)
    for attempt in range(_ATTEMPTS * _SETTINGS):
        if attempt % _ATTEMPTS == 0:
            setting = Setting.drawn(rng)
        draft = Draft(rng, setting)
        body = whole_kernel(draft)
        if draft.fits and overlaps.settle(draft):
            try:
                return Program(draft.source(body))
            except Undefined:
                continue
    raise Undefined(f"seed {seed} gave no defined program in {_SETTINGS} settings")
