"""Writes random epilogues, as source that `conformance.epilogues.epilogue_of` reads."""

from typing import NamedTuple

from conformance.epilogues import ACTIVATIONS
from conformance.scenario import kind_of

_KINDS = ("int", "float", "complex")  # each absorbs those before it
_WIDTHS = "qhnw"  # each twice the one before
_FLOAT_FUNCTIONS = (
    *(f"ops.{name}({{}})" for name in (*ACTIVATIONS, "exp", "log", "sqrt", "rsqrt", "sin", "cos")),
    *(f"ops.{name}(ops.abs({{}}) + 0.5)" for name in ("log", "sqrt", "rsqrt")),
    *("ops.leaky_relu({}, 0.0)", "ops.elu({}, 0.5)", "ops.clip({}, -0.75, 1.5)", "{} ** 0.5"),
)
_ARGUMENT_TYPES = {
    "int": ("int32", "int8", "uint8", "int64"),
    "float": ("float32", "float32", "bfloat16", "float16", "float64", "float8_e4m3fn"),
    "complex": ("complex64", "complex128"),
}


class Variable(NamedTuple):
    name: str
    kind: str
    width: str


class Written(NamedTuple):
    source: str
    kinds: tuple  # of each output


def random_epilogue(random, accumulator):
    return _Writer(random, accumulator).write()


class _Writer:
    """Every value depends on the product, so that its shape and type are plain."""

    def __init__(self, random, accumulator):
        kind = kind_of(accumulator)
        self.random, self.lines, self.args = random, [], []
        self.splits = self.joins = self.rank = self.k = 0
        self.has_short_integers = accumulator in ("int16", "uint16")  # which an index may not fit
        self.values = [Variable("z", kind, "n")]
        self.operand_kinds = {"complex": ["complex", "float"], "float": ["float"] * 5 + ["int"]}.get(
            kind, ["int", "int", "float"]
        )
        if kind == "bool":
            self.values = []
            self._assign("z * 3", "int", "n")

    def write(self):
        random = self.random
        steps = [self._function] * 3 + [self._arithmetic] * 5 + [self._choice] * 2
        steps += [self._position] * (not self.has_short_integers)
        steps += [self._split, self._join] * random.choice([0, 0, 2])
        for _ in range(random.choice([0, 1, 1, 2, 2, 3, 4, 5, 7, 10])):
            random.choice(steps)(self.values[-1] if random.random() < 0.8 else random.choice(self.values))
        chosen = [self.values[-1], *random.choices(self.values, k=random.choice([0, 0, 0, 1, 1, 2, 4]))]
        results, kinds = zip(*map(self._result, chosen), strict=True)
        returned = ", ".join(results)
        parameters = ", ".join(["ops", "z", *(f"x{index}" for index in range(len(self.args)))])
        body = "".join(f"{line}; " for line in self.lines)
        chooses = any(f"{name}(" in returned for name in ("max", "min", "topk"))
        facts = (tuple(self.args), self.splits, len(results), self.rank, chooses, self.k << self.splits)
        source = f"def f({parameters}): {body}return {returned}\nepilogue = Epilogue(f, *{facts})"
        return Written(source, kinds)

    def _assign(self, expression, kind, width):
        self.values.append(Variable(f"v{len(self.lines)}", kind, width))
        self.lines.append(f"{self.values[-1].name} = {expression}")

    def _other(self, x, kinds=_KINDS):
        """Something for `x` to meet, and its kind: an earlier value, a constant, a number or an array."""
        random = self.random
        peers = [y for y in self.values if y.width == x.width and y is not x and y.kind in kinds]
        if peers and random.random() < 0.4:
            return random.choice(peers)[:2]
        kind = random.choice([kind for kind in self.operand_kinds if kind in kinds])
        number = random.choice(
            {"int": [0, 1, 3, 100], "float": [0.5, -1.5, 0.1, 2.0], "complex": [1j, 2 - 0.5j]}[kind]
        )
        source = random.choice(["constant", "number", "array", "array", "array"])
        if source == "constant":
            return f"({number})", kind
        return self._argument(
            number if source == "number" else self._array(x, random.choice(_ARGUMENT_TYPES[kind]))
        ), kind

    def _array(self, x, dtype):
        axes = self.random.choice(["*m{}", "*m{}", "m{}", "{}", "{}", "m1", "*m1", "*1{}", "*11", ""])
        return f"{axes.format(x.width)}:{dtype}"

    def _argument(self, pattern):
        self.args.append(pattern)
        return f"x{len(self.args) - 1}"

    def _function(self, x):
        random = self.random
        if x.kind != "complex" and random.random() < (0.8 if x.kind == "float" else 0.3):
            operand = x.name if x.kind == "float" else f"({x.name} * 1e-4)"
            self._assign(random.choice(_FLOAT_FUNCTIONS).format(operand), "float", x.width)
            return
        form = random.choice(["-{}", "ops.abs({})", "{} ** 2", "{} ** 3", "{} ** 0"])
        self._assign(
            form.format(x.name), "float" if "abs" in form and x.kind == "complex" else x.kind, x.width
        )

    def _arithmetic(self, x):
        y, kind = self._other(x)
        kind = max(kind, x.kind, key=_KINDS.index)
        forms = ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / {}"]
        form = self.random.choice(
            forms + ["ops.maximum({}, {})", "ops.minimum({}, {})"] * (kind != "complex")
        )
        operands = self.random.sample([x.name, y], 2)
        self._assign(form.format(*operands), "float" if "/" in form and kind == "int" else kind, x.width)

    def _condition(self, x):
        random = self.random
        real = f"ops.abs({x.name})" if x.kind == "complex" else x.name
        comparison = (
            f"({real} {random.choice(['<', '<=', '>', '>=', '==', '!='])} {self._other(x, _KINDS[:2])[0]})"
        )
        if random.random() < 0.7:
            return comparison
        other = self._condition(x) if random.random() < 0.5 else self._argument(self._array(x, "bool"))
        return f"({random.choice(['', '~'])}{comparison} {random.choice('&|')} {other})"

    def _choice(self, x):
        y, kind = self._other(x)
        first, second = self.random.sample([x.name, y], 2)
        form = self.random.choice(["ops.where({}, {}, {})"] * 3 + ["{} * " + x.name + " + " + y])
        self._assign(
            form.format(self._condition(x), first, second), max(kind, x.kind, key=_KINDS.index), x.width
        )

    def _position(self, x):
        self.rank = max(self.rank, 1)
        index = f"ops.indices({x.name})[{{}}]".format
        forms = [
            f"{x.name} + {index(0)}",
            f"{x.name} - {index(1)}",
            f"ops.where({index(1)} <= {index(0)}, {x.name}, 1)",
        ]
        self._assign(self.random.choice(forms), x.kind, x.width)

    def _interleaving(self):
        self.rank = max(self.rank, 1)
        return self.random.choice(["", ", interleaved=True"])

    def _split(self, x):
        if x.width == _WIDTHS[0] or self.splits == 2:
            return
        self.splits += 1
        call, width = f"ops.split({x.name}{self._interleaving()})", _WIDTHS[_WIDTHS.index(x.width) - 1]
        for half in self.random.sample([0, 1], 2):
            self._assign(f"{call}[{half}]", x.kind, width)

    def _join(self, x):
        if x.width == _WIDTHS[-1] or self.joins == 2:
            return
        self.joins += 1
        y = self.random.choice([y for y in self.values if y.width == x.width])
        kind, width = max(x.kind, y.kind, key=_KINDS.index), _WIDTHS[_WIDTHS.index(x.width) + 1]
        self._assign(f"ops.join({x.name}, {y.name}{self._interleaving()})", kind, width)

    def _result(self, x):
        random = self.random
        if random.random() < 0.08:
            return self._condition(x), "bool"
        if random.random() < 0.65:
            return x.name, x.kind
        axis, rank = random.choice([(-1, 1), (-2, 2), (-1, 1), (-2, 2), (None, 0), ((-3, -2), 3)])
        self.rank = max(self.rank, rank)
        names = [
            "sum",
            "max",
            "min",
            "logsumexp",
            *{-1: ["argmax", "argmin", "topk", "topk"], -2: ["argmax", "argmin"]}.get(axis, []),
        ]
        name = "sum" if x.kind == "complex" else random.choice(names)
        if name == "topk":
            k, half = random.choice([1, 2, 3, 10, 33, 128]), random.randrange(2)
            self.k = max(self.k, k)
            return f"ops.topk({x.name}, {k}, largest={random.random() < 0.5})[{half}]", (x.kind, "index")[
                half
            ]
        return f"ops.{name}({x.name}, {axis})", "index" if "arg" in name else x.kind
