"""Which of its arguments a Triton kernel may write, as its source shows."""

import ast
import inspect
import textwrap
from collections import defaultdict
from functools import cache


def written_parameters(function):
    """The parameters from which the address of a store or an atomic is made, also within the functions that it calls.

    Strides and sizes are among them, so the answer means something only for tensors.
    """
    return _flow(function).written


class _Flow:
    """A name stands for all that is ever assigned to it."""

    def __init__(self, function):
        self._scope, self._parameters = function.__globals__, inspect.signature(function).parameters
        self._values = defaultdict(list)
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        for node in nodes:
            match node:
                case ast.Assign(targets=[target]) | ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                    self._assign(target, node.value)
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        self.written = self._origins([address for call in calls for address in self._addresses(call)])
        self.returned = self._origins([node.value for node in nodes if isinstance(node, ast.Return)])

    def _assign(self, target, value):
        match target, value:
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case _:
                for name in self._names(target):
                    self._values[name].append(value)

    def _origins(self, expressions):
        seen = set()
        while names := {name for each in expressions for name in self._names(each)} - seen:
            seen |= names
            expressions = [value for name in names for value in self._values[name]]
        return seen.intersection(self._parameters)

    def _names(self, node):
        """Those in an expression, less those that give it only a loaded value, a type or a condition."""
        match node:
            case ast.Name(id=name):
                return {name}
            case None | ast.Call(func=ast.Attribute(attr="load")) | ast.Attribute(attr="dtype") | ast.Compare():
                return set()
            case ast.Call() if callee := self._callee(node):
                parts = self._arguments(node, callee, _flow(callee).returned)
            case _:
                parts = ast.iter_child_nodes(node)
        return {name for part in parts for name in self._names(part)}

    def _addresses(self, call):
        if isinstance(call.func, ast.Attribute) and call.func.attr.startswith(("store", "atomic_")):
            return call.args[:1] or [each.value for each in call.keywords if each.arg == "pointer"]
        callee = self._callee(call)
        return self._arguments(call, callee, _flow(callee).written) if callee else []

    def _callee(self, call):
        return getattr(self._scope.get(call.func.id), "fn", None) if isinstance(call.func, ast.Name) else None

    def _arguments(self, call, callee, parameters):
        """What the call passes for those parameters."""
        keywords = {each.arg: each.value for each in call.keywords}
        unnamed = [each for each in inspect.signature(callee).parameters if each not in keywords]
        values = []
        for each in call.args:
            values += self._spread(each, 1 + len(unnamed) - len(call.args)) if isinstance(each, ast.Starred) else [each]
        passed = dict(zip(unnamed, values, strict=False)) | keywords
        return [value for parameter, value in passed.items() if parameter in parameters]

    def _spread(self, starred, count):
        match self._values[getattr(starred.value, "id", None)]:
            case [ast.Tuple(elts=values)]:
                return values
        return [starred.value] * count


_flow = cache(_Flow)
