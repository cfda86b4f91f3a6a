"""Reads our source for the names that it uses on objects of any kind."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "spectre"
_BY_STRING = ("getattr", "hasattr", "setattr", "delattr")


@dataclass(frozen=True)
class Use:
    """`holder.name`. In `a.b().c` the holder of `c` is `b`."""

    holder: str
    name: str
    place: str


@dataclass
class Reach:
    uses: list[Use] = field(default_factory=list)
    keywords: list[Use] = field(default_factory=list)  # in calls of SGLang's names
    overrides: list[Use] = field(default_factory=list)  # all that a subclass of SGLang's defines
    imported: dict[str, str] = field(default_factory=dict)  # from spectre.host -> place
    called: set[str] = field(default_factory=set)  # of those
    defined: set[str] = field(default_factory=set)
    words: set[str] = field(
        default_factory=set
    )  # strings, keywords and globals, which may be names passed on
    patterns: set[str] = field(default_factory=set)  # of names that an f-string builds


def read(*folders, without=()):
    paths = [path for folder in folders for path in sorted(PACKAGE.glob(folder))]
    paths = [path for path in paths if str(path.relative_to(PACKAGE)) not in without]
    return scan({str(path.relative_to(PACKAGE.parent)): path.read_text() for path in paths})


def scan(sources):
    reach = Reach()
    for path, source in sources.items():
        _Scanner(reach, path, ast.parse(source)).run()
    return reach


class _Scanner(ast.NodeVisitor):
    def __init__(self, reach, path, tree):
        self.reach, self.path, self.tree = reach, path, tree
        self.host, self.libraries = set(), set()

    def run(self):
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                self.libraries |= {(alias.asname or alias.name).split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module == "spectre.host":
                self.host |= {alias.name for alias in node.names}
                self.reach.imported |= {alias.name: self._place(node) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                self.libraries |= {alias.asname or alias.name for alias in node.names}
        self.visit(self.tree)

    def visit_ClassDef(self, node):
        members = dict(_members(node))
        self.reach.defined |= members.keys()
        for base in self.host.intersection(map(_last_name, node.bases)):
            self.reach.overrides += [Use(base, name, self._place(at)) for name, at in members.items()]
        self.generic_visit(node)

    def visit_Attribute(self, node):
        self._use(node.value, node.attr)
        self.generic_visit(node)

    def visit_Call(self, node):
        function, keywords = _last_name(node.func), {keyword.arg for keyword in node.keywords} - {None}
        self.reach.words |= keywords
        if function in self.host:
            self.reach.called.add(function)
            self.reach.keywords += [Use(function, name, self._place(node)) for name in sorted(keywords)]
        if function in _BY_STRING and isinstance(node.args[1], ast.Constant):
            self._use(node.args[0], node.args[1].value)
        elif function in _BY_STRING and isinstance(node.args[1], ast.JoinedStr):
            parts = node.args[1].values
            self.reach.patterns.add("".join(p.value if isinstance(p, ast.Constant) else "*" for p in parts))
        self.generic_visit(node)

    def visit_Name(self, node):
        if isinstance(node.ctx, ast.Store) and node.col_offset == 0:
            self.reach.words.add(node.id)  # SGLang may look for it in the module.

    def visit_Constant(self, node):
        if isinstance(node.value, str):
            self.reach.words.add(node.value)

    def _use(self, holder, name):
        if _first_name(holder) not in self.libraries - self.host:
            self.reach.uses.append(Use(_last_name(holder), name, self._place(holder)))

    def _place(self, node):
        return f"{self.path}:{node.lineno}"


def _members(cls):
    for statement in cls.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name, statement
        for target in (getattr(statement, "target", None), *getattr(statement, "targets", ())):
            if isinstance(target, ast.Name):
                yield target.id, statement
    for node in ast.walk(cls):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and _last_name(node.value) == "self":
            yield node.attr, node


def members_of(cls, is_base):
    """What a class defines, and for a base what it reads on `self` and leaves to a subclass to set."""
    attributes = [node for node in ast.walk(cls) if is_base and isinstance(node, ast.Attribute)]
    return dict(_members(cls)).keys() | {node.attr for node in attributes if _last_name(node.value) == "self"}


def buffers_of(cls):
    """What a torch module registers by name."""
    calls = [node for node in ast.walk(cls) if isinstance(node, ast.Call)]
    named = [call.args[0] for call in calls if _last_name(call) in ("register_buffer", "register_parameter")]
    return {name.value for name in named if isinstance(name, ast.Constant)}


def _last_name(node):
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", ""))


def _first_name(node):
    """A call ends the search: what a function of ours or a library's returns may be SGLang's."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", "")
