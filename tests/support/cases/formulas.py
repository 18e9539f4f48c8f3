"""Random elementwise graphs after a matmul, whose values have several users."""

import numpy as np
from scipy import special
from tvm import relax

from support.values import Value, op, rounding

F32 = "float32"


def monotonic(x, expr, function):
    """A kernel may be a few roundings off in a function's argument, and in its result."""
    exact, error = function(x.exact), x.error + 8 * rounding(x.exact, F32)
    error = np.maximum(*(abs(function(x.exact + side * error) - exact) for side in (1, -1)))
    # For a result of 16 bits, a GPU's functions are good to 2e-5, or to 2e-7 near a zero of log.
    coarse = any(each.itemsize == 2 for each in x.graph.inputs) * (2e-5 * abs(exact) + 2e-7)
    return Value(x.graph, expr, exact, error + 10 * rounding(exact, x.dtype) + coarse)


def function(name, reference):
    return lambda x: monotonic(x, getattr(op, name)(x.expr), reference)


def size(x):
    return Value(x.graph, op.abs(x.expr), abs(x.exact), x.error)


def positive(x):
    """Even at the end of its error."""
    return size(x).clip(0, 4) + 0.25


def power(x, exponent):
    expr = op.power(x.expr, relax.const(exponent, x.dtype))
    return monotonic(x, expr, lambda values: values**exponent)


def quotient(x, y):
    reciprocal = 1 / (y.exact - y.error)
    error = (x.error + abs(x.exact) * y.error / y.exact) * reciprocal
    exact = x.exact / y.exact
    return Value(x.graph, op.divide(x.expr, y.expr), exact, error + 4 * rounding(exact, x.dtype))


def extreme(name, x, y):
    exact, error = getattr(np, name)(x.exact, y.exact), np.maximum(x.error, y.error)
    return Value(x.graph, getattr(op, name)(x.expr, y.expr), exact, error)


def where(relation, x, y, yes, no):
    """Where rounding may decide the comparison, either branch is right."""
    holds, margin = getattr(np, relation)(x.exact, y.exact), x.error + y.error
    is_open = (abs(x.exact - y.exact) <= margin) & (x is not y)
    either = abs(yes.exact - no.exact) + yes.error + no.error
    error = np.where(is_open, either, np.where(holds, yes.error, no.error))
    expr = op.where(x.graph.emit(getattr(op, relation)(x.expr, y.expr)), yes.expr, no.expr)
    return Value(x.graph, expr, np.where(holds, yes.exact, no.exact), error)


def _leaky_relu(x):
    exact = np.where(x.exact > 0, x.exact, x.exact / 8)
    return Value(x.graph, op.nn.leakyrelu(x.expr, 1 / 8), exact, x.error)


UNARY = [
    size,
    _leaky_relu,
    function("negative", np.negative),
    function("tanh", np.tanh),
    function("erf", special.erf),
    function("sigmoid", special.expit),
    lambda x: function("exp", np.exp)(x.clip(-8, 2)),
    lambda x: function("log", np.log)(positive(x)),
    lambda x: function("sqrt", np.sqrt)(positive(x)),
    lambda x: function("rsqrt", lambda values: values**-0.5)(positive(x)),
    lambda x: monotonic(x, op.nn.softplus(x.expr), lambda values: np.logaddexp(0, values)),
    lambda x: power(x.clip(-2, 2), 3),
    lambda x: power(positive(x), -2),
    lambda x: power(positive(x), 0.75),
    lambda x: x.activate("relu"),
]
BINARY = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: quotient(x, positive(y)),
    lambda x, y: extreme("maximum", x, y),
    lambda x, y: extreme("minimum", x, y),
]
RELATIONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]


def random_formula(y, steps, dtype):
    """A formula of `y` and of operands of `dtype`. Each step uses the one before."""
    g, shape = y.graph, y.exact.shape
    inside = [y]

    def pick(choices):
        return choices[g.random.integers(len(choices))]

    def operand():
        if (kind := g.random.integers(6)) > 1:
            return pick(inside)
        if kind:
            return g.constant(g.random.normal(), y.dtype)
        return g.tensor([pick([1, each]) for each in shape], dtype).astype(y.dtype)

    for _ in range(steps):
        last, kind, order = inside[-1], g.random.integers(5), pick([1, -1])
        if kind < 2:
            inside.append(pick(UNARY)(last))
        elif kind < 4:
            # An operand that is prepared first would be a kernel of its own.
            combine = pick(BINARY)
            other = pick(inside) if combine is BINARY[3] else operand()
            inside.append(combine(*[last, other][::order]))
        else:
            branches = [pick(inside), operand()][::order]
            inside.append(where(pick(RELATIONS), last, operand(), *branches))
    return inside[-1].astype(dtype)


def after_a_matmul(g, dtype, steps, m=13, n=40):
    return random_formula(
        g.linear(m, n, 32, dtype, F32 if dtype.endswith("16") else dtype), steps, dtype
    )
