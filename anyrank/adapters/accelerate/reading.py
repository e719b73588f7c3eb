"""What the source of a script's loop says about its variables.

The body runs once for each of a rank's micro-batches, and not as often as its author counted on.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType

Loop = ast.For | ast.While

_ADDING = ("append", "extend", "update", "add", "add_batch")
_GATHERING = ("gather", "gather_for_metrics", "reduce")


def loops_around(code: CodeType, line: int) -> list[Loop]:
    """Those of this function that hold the line, outermost first."""
    return [loop for loop in _loops_beside(code, line) if _holds(loop, line)]


def label_of(code: CodeType, loop: ast.For) -> str:
    """Its variable, with a mark for each earlier loop that has the same. Edits seldom change it."""
    name, loops = ast.unparse(loop.target), _loops_beside(code, loop.lineno)
    alike = [
        other for other in loops if isinstance(other, ast.For) and ast.unparse(other.target) == name
    ]
    return name + "'" * alike.index(loop)


def is_in_the_header(loop: Loop, line: int) -> bool:
    return isinstance(loop, ast.For) and loop.lineno <= line <= (loop.iter.end_lineno or 0)


def calls_in(nodes: Iterable[ast.AST], *names: str) -> list[ast.Call]:
    calls = (node for node in _within(nodes) if isinstance(node, ast.Call))
    return [c for c in calls if getattr(c.func, "attr", getattr(c.func, "id", None)) in names]


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def variables_changed_in(loop: Loop) -> list[str]:
    """As expressions, such as `best` or `self.step`."""
    nodes = list(_within(loop.body))
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    grown = [_receiver(call) for call in calls_in(loop.body, *_ADDING)]
    return sorted(
        {ast.unparse(node) for node in (*stored, *grown) if node and _is_a_variable(node)}
    )


def may_be_left_early(outer: Loop, inner: Loop) -> bool:
    """Unless that only repeats a test by which the inner loop has been left already."""

    def tests_of_exits(nodes: list[ast.AST], test: str) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, ast.Break | ast.Return):
                yield test
            elif not isinstance(node, Loop | ast.FunctionDef):
                own = ast.unparse(node.test) if isinstance(node, ast.If) else test
                yield from tests_of_exits(list(ast.iter_child_nodes(node)), own)

    return bool({*tests_of_exits([*outer.body], "")} - {*tests_of_exits([*inner.body], "")})


def gathers_whole_rows(loop: Loop) -> bool:
    """Whether an evaluation keeps only what `gather_for_metrics` gives, and reduces it later."""
    gathers = calls_in(loop.body, "gather_for_metrics")
    first = min((call.lineno for call in gathers), default=0)
    others = ("gather", "gather_object", "reduce", "pad_across_processes", "mean", "sum", "item")
    is_simple = not any(
        isinstance(n, ast.AugAssign | ast.Break | ast.Continue | ast.If) for n in _within(loop.body)
    )
    is_kept_late = all((call.end_lineno or 0) >= first for call in calls_in(loop.body, *_ADDING))
    return bool(gathers) and is_simple and is_kept_late and not calls_in(loop.body, *others)


@dataclass
class Body:
    """Of the loop over the batches, leaving out what `if accelerator.sync_gradients` guards."""

    # Whether it has one backward pass, at which the micro-batch is therefore over.
    has_one_backward: bool = False
    # The variable that enumerate() counts in, and whether it is read before the backward pass.
    index: str | None = None
    reads_index_early: bool = False
    breaks_by_index_early: bool = False
    # Sums that grow before the backward pass.
    early: list[str] = field(default_factory=list)
    # Those that grow after it. Each has what it grows by, if that is the same in every turn.
    late: dict[str, ast.expr | None] = field(default_factory=dict)
    # Lists, meters and progress bars that it adds to, each with whether that is just the loss.
    grown: dict[str, bool] = field(default_factory=dict)
    # What sees one micro-batch in place of the global batch.
    partial: list[str] = field(default_factory=list)


def body_of(loop: Loop) -> Body:
    backwards = calls_in(loop.body, "backward")
    nested = [node for node in _within(loop.body) if isinstance(node, Loop)]
    body = Body(len(backwards) == 1 and not calls_in(nested, "backward"))
    # Where a function does the backward pass, a sum in the loop can only follow it.
    line = max((call.lineno for call in backwards), default=0)
    loss = {ast.unparse(a) for call in backwards for a in call.args[:1] if body.has_one_backward}
    stores = [n for n in _within([loop]) if isinstance(getattr(n, "ctx", None), ast.Store)]
    sums = {id(n.target) for n in _within(loop.body) if isinstance(n, ast.AugAssign)}
    set_at: dict[str, int] = {}
    for node in (node for node in stores if id(node) not in sums):
        set_at.setdefault(ast.unparse(node), getattr(node, "lineno", 0))

    def is_global(value: ast.AST) -> bool:
        return not (names_in(value) & set_at.keys()) - loss

    for node, is_conditional in _unguarded(loop.body):
        if isinstance(node, ast.AugAssign) and _is_a_variable(node.target):
            if set_at.get(name := ast.unparse(node.target), node.lineno) < node.lineno:
                continue  # A term of the loss, say.
            if node.lineno < line and isinstance(node.op, ast.Add | ast.Sub):
                body.early.append(name)
                continue
            is_plain = isinstance(node.op, ast.Add) and not is_conditional and name not in body.late
            body.late[name] = node.value if is_plain and is_global(node.value) else None
            body.partial += [name] * (not is_global(node.value))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if not ((receiver := _receiver(call)) and call in calls_in([call], *_ADDING)):
                continue
            name, given = ast.unparse(receiver), [*call.args, *call.keywords]
            if _is_a_variable(receiver) and set_at.get(name, node.lineno) >= node.lineno:
                body.grown[name] = node.lineno > line and all(map(is_global, given))
    late_gathers = (call for call in calls_in(loop.body, *_GATHERING) if call.lineno > line)
    body.partial += [
        ast.unparse(call)
        for call in late_gathers
        if "accelerator" in ast.unparse(call.func)
        and not (is_global(call) or call in calls_in(nested, *_GATHERING))
    ]
    _read_the_index(body, loop, line)
    return body


def _read_the_index(body: Body, loop: Loop, backward_line: int) -> None:
    if not (isinstance(loop, ast.For) and isinstance(loop.target, ast.Tuple)):
        return
    enumerates = calls_in([loop.iter], "enumerate")
    if not (enumerates and isinstance(first := loop.target.elts[0], ast.Name)):
        return
    if len(enumerates[0].args) == 1 and not enumerates[0].keywords:
        body.index = first.id
    for statement in loop.body:
        nodes = [
            n for n in _within([statement]) if getattr(n, "lineno", backward_line) < backward_line
        ]
        # Such a test passes over the batches from before the script's own checkpoint.
        skips = isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Continue)
        if not skips and any(isinstance(n, ast.Name) and n.id == first.id for n in nodes):
            body.reads_index_early = True
            body.breaks_by_index_early |= any(isinstance(n, ast.Break) for n in nodes)


def _unguarded(
    nodes: list[ast.stmt], is_conditional: bool = False
) -> Iterator[tuple[ast.stmt, bool]]:
    for node in nodes:
        yield node, is_conditional
        if isinstance(node, ast.With):
            yield from _unguarded(node.body, is_conditional)
        elif not (isinstance(node, ast.If) and "sync_gradients" in ast.unparse(node.test)):
            for part in ("body", "orelse", "finalbody"):
                yield from _unguarded(getattr(node, part, []), True)


def _receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def _is_a_variable(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_a_variable(node.value)
    return (
        _is_a_variable(node.value)
        if isinstance(node, ast.Attribute)
        else isinstance(node, ast.Name)
    )


@cache
def _loops_beside(code: CodeType, line: int) -> list[Loop]:
    tree = _tree_of(code.co_filename)
    nodes = tree.body
    if code.co_name != "<module>":
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        own = [node for node in functions if node.name == code.co_name and _holds(node, line)]
        nodes = own[-1].body if own else []
    return [node for node in _within(nodes) if isinstance(node, Loop)]


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """In the order of the source, and not into the functions and comprehensions in it."""
    for node in nodes:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            yield node
            yield from _within(ast.iter_child_nodes(node))


@cache
def _tree_of(file: str) -> ast.Module:
    with suppress(SyntaxError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")
