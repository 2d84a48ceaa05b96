"""A program that is being written: its parameters, its allocations and its blocks."""

import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from ..reference import components, numpy_type

_LDS_BYTES = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
_LDS_MARGIN = 2048
_THREADS = {32: 1, 64: 4, 96: 1, 128: 4, 192: 2, 256: 10, 320: 0.4, 384: 0.4, 512: 1.5, 1024: 0.2}
_LONG_ITERATIONS = {
    # By threads and by bytes of an operand: GEMMs just long enough for ping-pong clusters.
    (256, 2): ((128, 128, 32), (128, 128, 64), (128, 64, 64), (128, 256, 32)),
    (256, 4): ((64, 64, 32), (64, 64, 16)),
    (512, 2): ((128, 256, 64), (256, 128, 64), (128, 128, 128)),
    (512, 4): ((64, 128, 32), (128, 64, 32)),
}
_FP8 = {
    # Each chip's own encodings are the likeliest.
    "gfx90a": {"float8_e4m3fn": 1, "float8_e5m2fnuz": 1},
    "gfx942": {"float8_e4m3fnuz": 5, "float8_e5m2fnuz": 2, "float8_e4m3fn": 1},
    "gfx950": {"float8_e4m3fn": 5, "float8_e5m2": 2, "float8_e4m3fnuz": 1},
}
_DEPTHS = {1: (48, 80, 96, 160, 160, 192), 2: (48, 72, 80, 112, 20), 4: (18, 22, 36)}
"""By bytes of an operand: a K that ends in a shallower MFMA, or in a part of one."""
_THEMES = {
    None: 44,
    "constants": 7,
    "scopes": 7,
    "totals": 7,
    "slices": 5,
    "locals": 3,
    "overlap": 3,
    "recurrence": 2,
    "in place": 2,
    "rows": 1.5,
    "vectors": 6,
    "dynamic tiles": 4,
    "laid-out views": 2.5,
    "pictures": 2,
    "corners": 5,
}
_KEYWORDS = """
    asm auto bool case catch char const default delete do double enum explicit export extern false
    float friend goto inline int long namespace new operator private public register short signed
    sizeof static struct switch template this throw true typedef typename union unsigned using
    virtual void volatile xor
"""
_FRAGMENTS = """

def fragments(count, shape, dtype):
    return [T.alloc_fragment(shape, dtype) for _ in range(count)]"""


def weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def size_of(shape, dtype):
    scalar, width = components(dtype)
    return prod((*shape, *width)) * numpy_type(scalar).itemsize


def listed(items):
    return ", ".join(map(str, items))


def tupled(items):
    return f"({listed(items)}{',' * (len(items) == 1)})"


@dataclass(frozen=True)
class Setting:
    """What a seed keeps when its program is drawn again, so that rejections do not skew it."""

    chip: str
    threads: int
    extents: tuple
    """Tiles take their shapes from these three, and so fit one another."""
    operand: str
    multiplies: bool
    large: bool
    theme: str | None = None
    """Something uncommon that the program is sure to have."""
    depth: int | None = None
    """The K of its GEMMs, where that is not one of the extents."""

    @classmethod
    def drawn(cls, rng):
        chip, theme = rng.choice(list(_LDS_BYTES)), weighted(rng, _THEMES)
        if theme != "rows" and rng.random() < 0.06:
            threads, operand = rng.choice((256, 512)), rng.choice(("float16", "float32"))
            extents = rng.choice(_LONG_ITERATIONS[threads, size_of((), operand)])
            return cls(chip, threads, extents, operand, multiplies=True, large=True, theme=theme)
        threads = weighted(rng, _THREADS)
        operands = {"float16": 12, "bfloat16": 2, "float32": 2, "int8": 1}
        operand = weighted(rng, operands | {weighted(rng, _FP8[chip]): 2.5})
        depth = rng.choice(_DEPTHS[size_of((), operand)]) if rng.random() < 0.15 else None
        sizes = {16: 6, 32: 8, 64: 4, 48: 1.5, 24: 0.5, 40: 0.5, 8: 0.5, rng.randint(3, 40): 1}
        while True:
            extents = tuple(weighted(rng, sizes) for _ in "mnk")
            if max(extents) * max(*extents, (depth or 0) // 3) <= max(16 * threads, 1024):
                multiplies = rng.random() < 0.85
                return cls(chip, threads, extents, operand, multiplies, False, theme, depth)

    @property
    def accumulator(self):
        return "int32" if self.operand == "int8" else "float32"


@dataclass(frozen=True)
class Index:
    """An integer expression that is meant to be from 0 to below `reach`."""

    text: str
    reach: int

    def __str__(self):
        return self.text

    @property
    def term(self):
        """As an operand of `*` or `%`."""
        return f"({self})" if " " in self.text else self.text


class Draft:
    def __init__(self, rng, setting):
        self.rng, self.setting = rng, setting
        self.declarations = []
        self.notes = defaultdict(list)
        """The names besides `main`, `CHIP` and `VALUES` that `Program` reads."""
        self.tensors = {}
        """The shape and the type of each that starts with random numbers."""
        self.falsehoods = []
        """Conditions on arguments that are false, and would let a bounds check go."""
        self.owes_theme = True
        self.lds_bytes = self.statements = 0
        self.spare_fragments = []
        """Those of a list comprehension that are not in use yet."""
        self._parameters, self._sizes, self._values = [], [], {}
        self._names = Counter()
        self._draw_grid()
        self._draw_threads()

    def _draw_threads(self):
        """`tx` numbers them all, in however many dimensions."""
        count = self.setting.threads
        self.threads, self._numbering = (count,), "T.get_thread_binding()"
        if self.chance(0.1):
            y, z = self.rng.choice(((2, 1), (4, 1), (8, 1), (2, 2), (1, 2), (4, 2)))
            self.threads = (x := count // (y * z), y, z)[: 3 if z > 1 else 2]
            steps = enumerate((1, x, x * y)[: len(self.threads)])
            self._numbering = " + ".join(f"T.get_thread_binding({a}) * {n}" for a, n in steps)

    def _draw_grid(self):
        groups = weighted(self.rng, {1: 6, 2: 4, 3: 1, 4: 0.5})
        if self.setting.large:
            groups = min(groups, 2)
        if groups == 4:
            self._grid, self._axes, self.group = "2, 2", "(bx, by)", Index("by * 2 + bx", 4)
            return
        self._grid, self._axes, self.group = groups, "bx", Index("bx", groups)
        if self.chance(0.8 if self.setting.large else 0.2):
            self._grid = f"T.ceildiv({self.scalar(groups * 8 - self.rng.randrange(8))}, 8)"

    def split_into_rows(self, rows):
        """Each row of threads then takes the place of a workgroup."""
        self.threads, self.notes["BY_ROWS"] = (self.setting.threads // rows, rows), True
        self.group = Index(f"{self.group.term} * {rows} + ty", self.group.reach * rows)
        self.declarations.append("ty = T.get_thread_binding(1)")

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self, stem):
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    def scalar(self, value, dtype="int32"):
        name = self.name("n")
        self._parameters.append(f"{name}: T.{dtype}")
        self._values[name] = value
        return name

    def dynamic(self, size):
        self._sizes.append(name := self.name("M"))
        self._values[name] = size
        return name

    def value(self, size):
        """Of a number, a scalar argument or a dynamic size."""
        return self._values.get(size, size)

    def tensor(self, stem, shape, dtype):
        name = self.name(stem)
        self.tensors[name] = tuple(map(self.value, shape)), dtype
        self._parameters.append(f'{name}: T.Tensor({tupled(shape)}, "{dtype}")')
        return name

    def table(self, entries, dtype="int32"):
        name = self.tensor("Table", (len(entries),), dtype)
        self._values[name] = entries
        del self.tensors[name]
        return name

    def variable(self, dtype, start):
        name = self.name("v")
        self.declarations.append(f'{name} = T.alloc_var("{dtype}", init={start})')
        return name

    def declare(self, stem, scope, shape, dtype):
        """The name of a new buffer."""
        name = self.name(stem)
        self.declarations.append(f'{name} = T.alloc_{scope}({tupled(shape)}, "{dtype}")')
        self.lds_bytes += size_of(map(self.value, shape), dtype) * (scope == "shared")
        return name

    @property
    def fits(self):
        return self.lds_bytes + _LDS_MARGIN <= _LDS_BYTES[self.setting.chip]

    def source(self, body):
        lines = [*self.declarations, *body.lines]
        if any("tx" in line for line in lines):
            lines.insert(0, f"tx = {self._numbering}")
        threads = self.threads if len(self.threads) > 1 else self.threads[0]
        text = "\n".join(
            [
                "import tilelang.language as T\n",
                f'CHIP = "{self.setting.chip}"',
                f"VALUES = {self._values}",
                *(f"{name} = {value}" for name, value in self.notes.items()),
                *(f'{name} = T.dynamic("{name}")' for name in self._sizes),
                *[_FRAGMENTS] * bool(self._names["fs"]),
                "\n\n@T.prim_func\ndef main(",
                *(f"    {parameter}," for parameter in self._parameters),
                "):",
                f"    with T.Kernel({self._grid}, threads={threads}) as {self._axes}:",
                *(f"        {line}" for line in lines),
                "",
            ]
        )
        return self._with_keywords(text) if self.chance(0.04) else text

    def _with_keywords(self, text):
        """Some of its names become words that C++ reserves."""
        names = [f"{stem}{n}" for stem, count in self._names.items() for n in range(count)]
        chosen = self.rng.sample([*names, "bx", "tx", "i"], 3)
        words = dict(zip(chosen, self.rng.sample(_KEYWORDS.split(), 3), strict=True))
        return re.sub(r"\w+", lambda name: words.get(name[0], name[0]), text)


class Block:
    """A run of statements, with the tiles and the indices that are defined from there on.

    A block joins its parent when it is closed. Until then, what is added to the parent comes first.
    """

    def __init__(self, draft, parent=None, *, iterations=None, thread_group=None):
        self.draft, self.rng, self.chance, self.parent = draft, draft.rng, draft.chance, parent
        self.lines, self.own_tiles, self.own_indices = [], [], []
        self.is_loop, self.is_thread_group = iterations is not None, thread_group is not None
        self.runs = (parent.runs if parent else 1) * max(iterations or 1, 1)
        inherited = parent.thread_group if parent else range(draft.setting.threads)
        self.thread_group = thread_group or inherited

    def add(self, *lines):
        self.lines += lines
        self.draft.statements += len(lines)

    @contextmanager
    def nested(self, header, **options):
        child, first_side = Block(self.draft, self, **options), []
        if header == "else":
            start = max(at for at, line in enumerate(self.lines) if line.startswith("if "))
            self.lines, first_side = self.lines[:start], self.lines[start:]
        yield child
        self.lines += first_side
        self.lines += [f"{header}:", *(f"    {line}" for line in child.lines or ["pass"])]

    @property
    def chain(self):
        """This block and those around it, from the inside."""
        return [self, *(self.parent.chain if self.parent else ())]

    @property
    def thread_group_chain(self):
        """This block and those around it, as far out as the same threads run."""
        if self.is_thread_group or not self.parent:
            return [self]
        return [self, *self.parent.thread_group_chain]

    @property
    def everyone(self):
        return not self.thread_group_chain[-1].is_thread_group

    @property
    def in_loop(self):
        return any(block.is_loop for block in self.thread_group_chain)

    @property
    def tiles(self):
        """The newest first. A thread group has only the fragments that it made."""
        return [
            tile
            for block in self.chain
            for tile in reversed(block.own_tiles)
            if tile.scope != "fragment" or block in self.thread_group_chain
        ]

    @property
    def indices(self):
        """Those on which all threads agree, the newest first."""
        return [index for block in self.chain for index in reversed(block.own_indices)]

    def outer(self):
        """A block around this one, if there is any that the same threads run."""
        return self.rng.choice(self.thread_group_chain[1:] or [self])

    def early(self, items):
        """One of the items, and most often the first."""
        return self.rng.choices(items, [0.3**rank for rank in range(len(items))])[0]
