"""Translates torch's symbolic sizes, which are sympy expressions, to TVM's."""

import operator
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import sympy
import torch
from tvm import sym

from .... import tir
from ....ir.queries import as_index
from ....ir.shapes import Dimension
from ...errors import ModelError

# By class name, since torch derives its own classes for several of these.
_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": partial(tir.intrinsic, "floordiv"),
    "CleanDiv": partial(tir.intrinsic, "floordiv"),
    "Mod": partial(tir.intrinsic, "floormod"),
    "PythonMod": partial(tir.intrinsic, "floormod"),
    "Min": tir.minimum,
    "Max": tir.maximum,
    "Equality": tir.equal,
    "Unequality": tir.not_equal,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": tir.all_of,
    "Or": tir.any_of,
}
# These take float64, as Python's arithmetic on sizes does.
_ON_FLOATS: dict[str, Any] = {
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": partial(tir.intrinsic, "pow"),
    "OpaqueUnaryFn_sqrt": partial(tir.intrinsic, "sqrt"),
    "OpaqueUnaryFn_log": partial(tir.intrinsic, "log"),
    "TruncToInt": lambda x: x.astype("int64"),
    "FloorToInt": lambda x: tir.intrinsic("floor", x).astype("int64"),
    "CeilToInt": lambda x: tir.intrinsic("ceil", x).astype("int64"),
}

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


def expression(size: Any) -> sympy.Basic:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def _as_expression(number: Dimension) -> Any:
    return tir.const(number, "float64") if isinstance(number, float) else as_index(number)


class Sizes:
    """The symbols that the inputs define, and the conditions that those must meet."""

    def __init__(self, spellings: Mapping[sympy.Symbol, str | int]) -> None:
        """A symbol is given a name, or is fixed at a number. Those of one name are equal."""
        self._spellings = {x: name for x, name in spellings.items() if isinstance(name, str)}
        self._fixed = {x: sympy.Integer(n) for x, n in spellings.items() if isinstance(n, int)}
        named = {name: x for x, name in self._spellings.items()}
        self._fixed |= {x: named[name] for x, name in self._spellings.items() if named[name] != x}
        self.conditions: list[sympy.Basic] = []
        self._known: dict[sympy.Basic, Dimension] = {}
        self._names: dict[sympy.Basic, sympy.Basic] = {}
        self._inputs: set[sympy.Basic] = set()
        self._derived: dict[sympy.Basic, tuple[tir.Variable, Dimension]] = {}
        # The sizes of the axes so far, and what the conditions say is zero.
        self._extents: set[sympy.Basic] = set()
        self._zeros: list[sympy.Basic] = []
        self._analyzer = sym.Analyzer()

    def _expression(self, size: Any) -> sympy.Basic:
        return expression(size).xreplace(self._fixed)

    def define(self, axes: list[tuple[Any, str]]) -> None:
        """Take the symbols from the inputs' sizes, each given with a name for messages."""
        self._take_equalities()
        named = [(self._expression(size), sympy.Symbol(name, integer=True)) for size, name in axes]
        self._inputs.update(size for size, _ in named)
        self._extents.update(self._inputs)
        for size, name in sorted(named, key=lambda axis: not axis[0].is_Symbol):
            if size.free_symbols <= self._known.keys():
                continue
            offset, term = size.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if not symbol.is_Symbol:
                raise ModelError(f"the size {size} of {name} is not supported")
            # Relax binds only a size that is a bare variable, so solve for the n in a * n + b.
            variable = tir.symbol(self._spellings.get(symbol, str(symbol)))
            self._known[size] = self._known[name] = variable
            self._known.setdefault(symbol, (variable - int(offset)) // int(factor))
            self._names[symbol] = (name - offset) / factor
            if factor != 1:
                self.conditions.append(sympy.Eq(sympy.Mod(name - offset, factor), 0))

    def _take_equalities(self) -> None:
        """An export may assert that two sizes are equal, and still spell them differently."""
        for condition in map(self._expression, self.conditions):
            if isinstance(condition, sympy.Eq):
                if condition.lhs.is_Symbol and condition.rhs.is_Integer:
                    self._fixed[condition.lhs] = condition.rhs
                else:
                    self._zeros.append(condition.lhs - condition.rhs)

    def _first_spelling(self, expr: sympy.Basic) -> sympy.Basic:
        """A number or an earlier size that `expr` is asserted to equal, so that TVM sees it too."""
        if expr.is_Integer or expr in self._extents:
            return expr
        for zero in map(self._expression, self._zeros):
            for other in (expr - zero, expr + zero):
                if other.is_Integer or other in self._extents:
                    return other
        self._extents.add(expr)
        return expr

    def checks(self) -> list[tuple[Any, str]]:
        """Each condition, with its wording in terms of the inputs."""
        open_ = [x for x in map(self._expression, self.conditions) if x is not sympy.true]
        return [(self.translate(each), str(each.xreplace(self._names))) for each in open_]

    def extent(self, size: Any) -> Dimension:
        """The size of an axis, as a product of numbers and variables.

        TVM cannot schedule a GPU loop over a sum such as n + 2 inside another symbolic loop, so
        each such factor gets a variable of its own, which `definitions` computes.
        """
        expr = self._first_spelling(self._expression(size))
        if expr.is_Atom or expr in self._inputs:
            return self.translate(expr)
        product = as_index(1)
        for factor in sympy.Mul.make_args(sympy.factor(expr) if expr.is_Add else expr):
            if factor.is_Integer and factor < 0:
                return self._variable_for(expr)
            simple = factor.as_base_exp()[0].is_Atom
            product *= self.translate(factor) if simple else self._variable_for(factor)
        return self._analyzer.simplify(product)

    def _variable_for(self, expr: sympy.Basic) -> tir.Variable:
        if expr not in self._derived:
            variable = tir.symbol(f"size{len(self._derived)}")
            self._derived[expr] = variable, self.translate(expr)
        return self._derived[expr][0]

    def definitions(self) -> list[tuple[tir.Variable, Dimension]]:
        return list(self._derived.values())

    def translate(self, size: Any) -> Dimension:
        expr = self._expression(size)
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_Integer:
            return int(expr)
        if expr.is_Float or expr.is_Rational:
            return float(expr)
        if expr in self._known:
            return self._known[expr]
        if not expr.free_symbols <= self._known.keys():
            raise ModelError("a size or a number depends on the values in a tensor")
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return reduce(operator.mul, [self.translate(expr.base)] * int(expr.exp))
        name = type(expr).__name__
        if name not in _OPERATORS and name not in _ON_FLOATS:
            raise ModelError(f"the size expression {expr} is not supported")
        operands = [_as_expression(self.translate(operand)) for operand in expr.args]
        if name in _ON_FLOATS:
            return _ON_FLOATS[name](*(operand.astype("float64") for operand in operands))
        result = reduce(_OPERATORS[name], operands)
        # TVM's fusion compares shapes by their spelling, so use the one that its operators infer.
        return self._analyzer.simplify(result)
