"""Cuts a failing program down while it stays defined and fails in the same way."""

import ast
import copy

_CONTROL = (ast.For, ast.While, ast.If, ast.With)
_CHOICES = ("if_then_else", "max", "min", "abs", "exp2")
_SETTINGS = ("CHIP", "VALUES", "UNORDERED", "BITWISE", "BY_ROWS", "PASS_CONFIGS", "MAY_REFUSE")


def shrink(source, outcome, check):
    """The smallest source that was found, and its outcome. `check` gives a source's outcome."""
    tree, tried = _tidied(ast.parse(source)), set()

    def adopt(candidate):
        nonlocal tree, outcome
        candidate = _tidied(candidate)
        if (text := _printed(candidate)) in tried:
            return False
        tried.add(text)
        if (found := check(text)).symptom != outcome.symptom:
            return False
        tree, outcome = candidate, found
        return True

    progress = True
    while progress:
        progress = False
        for edits in (_removals, _unwrappings, _simplifications):
            position = 0
            while position < len(list(edits(_kernel(tree)))):
                candidate = copy.deepcopy(tree)
                _apply(*list(edits(_kernel(candidate)))[position])
                if adopt(candidate):
                    progress = True
                else:
                    position += 1
    return _printed(tree), outcome


def _main(tree):
    return next(node for node in tree.body if getattr(node, "name", None) == "main")


def _kernel(tree):
    return _main(tree).body[-1]


def _apply(holder, key, replacement):
    if isinstance(holder, list):
        holder[key] = replacement
    else:
        setattr(holder, key, replacement)


def _statements(root):
    """Each with its list and its slice of that: the outermost first, and then the last first."""
    for node in ast.walk(root):
        for body in (getattr(node, "body", []), getattr(node, "orelse", [])):
            if isinstance(node, ast.stmt):
                yield from ((body, slice(n, n + 1), body[n]) for n in reversed(range(len(body))))


def _removals(kernel):
    """All that mentions a tile, then single statements."""
    for statement in kernel.body[::-1]:
        if _is_allocation(statement):
            yield kernel, "body", _without(kernel.body, statement.targets[0].id)
    for body, place, statement in _statements(kernel):
        if not _is_allocation(statement):
            yield body, place, []


def _is_allocation(statement):
    call = statement.value if isinstance(statement, ast.Assign) else None
    return isinstance(call, ast.Call) and any(w in _called(call) for w in ("alloc_", "fragments"))


def _sides(statement):
    return [side for side in ("body", "orelse") if hasattr(statement, side)]


def _without(body, name):
    kept = []
    for statement in map(copy.copy, body):
        if isinstance(statement, _CONTROL):
            for side in _sides(statement):
                setattr(statement, side, _without(getattr(statement, side), name))
        if name not in _names(statement):
            kept.append(statement)
    return kept


def _unwrappings(kernel):
    """A branch becomes one of its sides, and a loop becomes its first iteration."""
    for body, place, statement in _statements(kernel):
        if isinstance(statement, ast.If | ast.While | ast.With):
            sides = (getattr(statement, side) for side in _sides(statement))
            yield from ((body, place, side) for side in sides if side)
        elif isinstance(statement, ast.For) and _called(statement.iter) != "Parallel":
            first = [ast.parse(f"{name} = 0").body[0] for name in sorted(_names(statement.target))]
            yield body, place, first + statement.body


def _simplifications(kernel):
    for parent in ast.walk(ast.Module(kernel.body, [])):
        if _is_allocation(parent):
            continue
        for field, child in ast.iter_fields(parent):
            places = enumerate(child) if isinstance(child, list) else [(field, child)]
            holder = child if isinstance(child, list) else parent
            for key, node in places:
                yield from ((holder, key, simpler) for simpler in _simpler(node))


def _simpler(node):
    match node:
        case ast.BinOp(op=ast.Mod() | ast.Mult(), right=ast.Constant()):
            return [ast.Constant(0), node.left]
        case ast.BinOp():
            return [side for side in (node.left, node.right) if _names(side)]
        case ast.BoolOp():
            return node.values
        case ast.Call() if _called(node) in _CHOICES:
            return [arg for arg in node.args[_called(node) == "if_then_else" :] if _names(arg)]
        case ast.Call() if _called(node) == "Pipelined":
            return [ast.Call(ast.Attribute(ast.Name("T"), "serial"), node.args, [])]
        case ast.Call() if _called(node) == "gemm":
            kept = [keyword for keyword in node.keywords if keyword.arg != "policy"]
            return [ast.Call(node.func, node.args, kept)] * (kept != node.keywords)
    return []


def _called(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _names(root):
    return {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}


def _tidied(tree):
    """With no empty block, and no definition, parameter or value that nothing uses."""
    while True:
        before, main = ast.dump(tree), _main(tree)
        used = {
            node.id
            for node in ast.walk(main)
            if isinstance(node, ast.Name) and not isinstance(getattr(node, "ctx", None), ast.Store)
        }
        used |= {
            getattr(n.target, "id", "") for n in ast.walk(main) if isinstance(n, ast.AugAssign)
        }
        main.args.args = [parameter for parameter in main.args.args if parameter.arg in used]
        _kernel(tree).body = _pruned(_kernel(tree).body, used) or [ast.Pass()]
        tree.body = [node for node in tree.body if _is_needed(node, used)]
        for node in tree.body:
            if isinstance(node, ast.Assign) and node.targets[0].id == "VALUES":
                values = ast.literal_eval(node.value)
                kept = {name: value for name, value in values.items() if name in used}
                node.value = ast.parse(repr(kept), mode="eval").body
        if ast.dump(tree) == before:
            return tree


def _pruned(body, used):
    kept = []
    for statement in body:
        if isinstance(statement, _CONTROL):
            for side in _sides(statement):
                setattr(statement, side, _pruned(getattr(statement, side), used))
            if not any(getattr(statement, side) for side in _sides(statement)):
                continue
            statement.body = statement.body or [ast.Pass()]
        if not isinstance(statement, ast.Pass) and _is_needed(statement, used):
            kept.append(statement)
    return kept


def _is_needed(statement, used):
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.FunctionDef(name=name):
            if name == "OVERLAP":
                return set(ast.literal_eval(statement.value)[:2]) <= used
            return name in ("main", *_SETTINGS) or name in used or "atomic" in ast.dump(statement)
    return True


def _printed(tree):
    text, parameters = ast.unparse(ast.fix_missing_locations(tree)), _main(tree).args
    lines = "".join(f"\n    {ast.unparse(parameter)}," for parameter in parameters.args)
    return text.replace(f"main({ast.unparse(parameters)})", f"main({lines}\n)") + "\n"
