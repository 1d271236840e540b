"""Find the statements and methods that an algorithm can reach.

The analysis infers no types. A method is reached if its class is, and reached code mentions its name.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable

from rankfill.export.source_index import SourceIndex
from rankfill.export.source_module import (
    SourceModule,
    get_bound_names,
    list_evaluated_nodes,
    list_referenced_names,
)

# These neither call nor register a method. Any other base class or decorator might.
_PASSIVE_BASES = frozenset({"NamedTuple"})
_PASSIVE_DECORATORS = frozenset({"cached_property", "classmethod", "dataclass", "property", "staticmethod"})
# Attributes that other packages look up on an argument: a SciPy linear operator, a mapping or a stream.
_DUCK_TYPED_ATTRIBUTES = frozenset(
    {"shape", "dtype", "matvec", "rmatvec", "matmat", "rmatmat", "keys", "read", "write", "flush", "close"}
)
# The index of the argument that is an attribute name, for each function that takes one.
_ATTRIBUTE_ARGUMENT_INDICES = {"getattr": 1, "hasattr": 1, "attrgetter": 0, "methodcaller": 0}


def _get_head_name(expression: ast.expr) -> str:
    """Return ``"f"`` for ``f``, ``f(x)`` and ``f[x]``."""
    match expression:
        case ast.Call(func=head) | ast.Subscript(value=head):
            return _get_head_name(head)
    return ast.unparse(expression)


def _has_only_passive_decorators(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    return all(_get_head_name(decorator) in _PASSIVE_DECORATORS for decorator in definition.decorator_list)


def _is_optional_method(method: ast.FunctionDef) -> bool:
    """Return whether `method` runs only if code mentions its name, unlike ``__add__`` or ``_repr_html_``."""
    is_hook = method.name.startswith("_") and method.name.endswith("_")
    return not is_hook and _has_only_passive_decorators(method)


def _list_member_names(definition: ast.ClassDef) -> list[str]:
    return [name for statement in definition.body for name in get_bound_names(statement)]


def _list_attribute_names(node: ast.AST) -> list[str]:
    """Return the attributes that `node` can look up. Any string might be passed to ``getattr``."""
    match node:
        case ast.Attribute():
            return [node.attr]
        case ast.MatchClass():
            return node.kwd_attrs
        case ast.Constant(str() as text):
            return text.split(".")
    return []


def _is_computed_attribute_lookup(node: ast.AST) -> bool:
    """Return whether `node` looks up an attribute whose name it computes, as ``getattr(x, f"_{y}")`` does."""
    if not isinstance(node, ast.Call):
        return False
    argument_index = _ATTRIBUTE_ARGUMENT_INDICES.get(_get_head_name(node).rpartition(".")[2])
    if argument_index is None or argument_index >= len(node.args):
        return False
    return not isinstance(node.args[argument_index], ast.Constant | ast.Name | ast.Attribute)


def _find_registration_targets(statement: ast.stmt) -> list[str] | None:
    """Return None if `statement` only defines names. Otherwise return the names to which it adds behavior.

    An example is ``@overload(target)``, which Numba uses without any reference to the decorated function.
    """
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.TypeAlias():
            return None
        case ast.Assign() | ast.AnnAssign():
            return None if get_bound_names(statement) else []
        case ast.FunctionDef() | ast.ClassDef():
            for decorator in statement.decorator_list:
                if isinstance(decorator, ast.Call) and decorator.args:
                    return list_referenced_names(decorator.args)
                if isinstance(decorator, ast.Attribute):
                    return list_referenced_names([decorator])
            return None
    return []


class ReachableCode:
    """The top-level statements, methods and external imports on which some names depend, transitively.

    The user may call any public method of `documented_classes`. If `keep_all_methods`, no method is omitted.
    """

    def __init__(
        self, index: SourceIndex, documented_classes: Collection[str] = (), *, keep_all_methods: bool = False
    ) -> None:
        self.statements: set[ast.stmt] = set()
        self.omitted_methods: dict[ast.FunctionDef, SourceModule] = {}
        # The imported aliases by module. The key of a plain ``import`` statement is None.
        self.imports: dict[str | None, set[str]] = defaultdict(set)
        self._index = index
        self._documented_classes = documented_classes
        self._keep_all_methods = keep_all_methods
        self._attribute_names = set(_DUCK_TYPED_ATTRIBUTES)

    def include_names(self, module: SourceModule, names: Iterable[str]) -> None:
        """Include the definitions of `names` as seen from `module`, and everything that they can reach."""
        for name in names:
            self._include_name(module, name)
        # Each pass but the last includes at least one more method or statement.
        while self._include_reached_methods() or self._include_registrations():
            pass

    def _include_name(self, module: SourceModule, name: str) -> None:
        statement = self._index.resolve_name(module, name)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = statement.names[get_bound_names(statement).index(name)]
            self.imports[getattr(statement, "module", None)].add(ast.unparse(alias))
        elif statement is not None:
            self._include_statement(statement)

    def _include_statement(self, statement: ast.stmt) -> None:
        if statement in self.statements:
            return
        self.statements.add(statement)
        module = self._index.modules_by_statement[statement]
        if isinstance(statement, ast.ClassDef):
            self._include_class(module, statement)
        else:
            self._scan_node(module, statement)

    def _scan_node(self, module: SourceModule, root: ast.AST) -> None:
        """Include the names within `root`, and record the attributes that it can look up."""
        for node in ast.walk(root):
            if isinstance(node, ast.Name):
                self._include_name(module, node.id)
            self._attribute_names.update(_list_attribute_names(node))
            self._keep_all_methods |= _is_computed_attribute_lookup(node)

    def _include_class(self, module: SourceModule, definition: ast.ClassDef) -> None:
        """Include a class, except for the methods that only run if project code mentions their names."""
        hierarchy = self._list_class_hierarchy(definition)
        if definition.name in self._documented_classes:
            member_names = [name for base in hierarchy for name in _list_member_names(base)]
            self._attribute_names.update(name for name in member_names if not name.startswith("_"))
        if not all(self._is_passive_class(base) for base in hierarchy):
            # For a protocol, this also retains the methods that ``isinstance`` looks up in other classes.
            self._attribute_names.update(name for base in hierarchy for name in _list_member_names(base))
        # The class body can refer to a method by its bare name, as in ``__radd__ = add``.
        self._attribute_names.update(list_referenced_names(list_evaluated_nodes(definition)))
        for node in ast.iter_child_nodes(definition):
            is_first_statement = node is definition.body[0]  # The body of a class cannot be empty.
            if isinstance(node, ast.FunctionDef) and _is_optional_method(node) and not is_first_statement:
                self.omitted_methods[node] = module
            else:
                self._scan_node(module, node)

    def _resolve_base(self, definition: ast.ClassDef, base: ast.expr) -> ast.stmt | None:
        return self._index.resolve_name(self._index.modules_by_statement[definition], _get_head_name(base))

    def _list_class_hierarchy(self, definition: ast.ClassDef) -> list[ast.ClassDef]:
        """Return `definition` and its ancestors in the project."""
        hierarchy = [definition]
        for base in definition.bases:
            base_definition = self._resolve_base(definition, base)
            if isinstance(base_definition, ast.ClassDef):
                hierarchy += self._list_class_hierarchy(base_definition)
        return hierarchy

    def _is_passive_class(self, definition: ast.ClassDef) -> bool:
        """Return whether no external base class, metaclass or decorator can use the methods of a class."""
        external_bases = {
            _get_head_name(base)
            for base in definition.bases
            if not isinstance(self._resolve_base(definition, base), ast.ClassDef)
        }
        has_passive_bases = external_bases <= _PASSIVE_BASES and not definition.keywords
        return has_passive_bases and _has_only_passive_decorators(definition)

    def _include_reached_methods(self) -> bool:
        """Include the omitted methods whose names are now mentioned. Return whether there were any."""
        methods = [
            method
            for method in self.omitted_methods
            if self._keep_all_methods or method.name in self._attribute_names
        ]
        for method in methods:
            self._scan_node(self.omitted_methods.pop(method), method)
        return bool(methods)

    def _include_registrations(self) -> bool:
        """Include the needed registrations of the modules in use. Return whether there were any."""
        modules = {self._index.modules_by_statement[statement] for statement in self.statements}
        registrations = [
            statement
            for module in modules
            for statement in module.statements
            if statement not in self.statements and self._is_needed_registration(module, statement)
        ]
        for statement in registrations:
            self._include_statement(statement)
        return bool(registrations)

    def _is_only_wrapped(self, module: SourceModule, statement: ast.stmt) -> bool:
        """Return whether each decorator of `statement` is a project function that returns a wrapper."""
        if not isinstance(statement, ast.FunctionDef):
            return False
        for decorator in statement.decorator_list:
            definition = self._index.resolve_name(module, _get_head_name(decorator))
            names = list_referenced_names([definition] if definition else [])
            if "wraps" not in names or "overload" in names:
                return False
        return True

    def _is_needed_registration(self, module: SourceModule, statement: ast.stmt) -> bool:
        """Return whether `statement` is a registration, other than one for unreached project code."""
        target_names = _find_registration_targets(statement)
        if target_names is None or self._is_only_wrapped(module, statement):
            return False
        targets = [self._index.resolve_name(module, name) for name in target_names]
        definitions = {target for target in targets if isinstance(target, ast.FunctionDef | ast.ClassDef)}
        return not definitions or not definitions.isdisjoint(self.statements)
