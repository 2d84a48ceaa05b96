"""Takes named slices out of a program's source.

TileLang decides what a named slice means while it builds the PrimFunc, so the reference would
inherit its mistakes. Here the name means what it does in Python: the slice.
"""

import ast


def with_slices_in_place(source):
    """`h = a[:, :8]; T.clear(h)` becomes `T.clear(a[:, :8])`. The bounds must not change between.

    A source with no named slice comes back as it is.
    """
    inliner = _Inliner()
    tree = inliner.visit(ast.parse(source))
    return ast.unparse(tree) if inliner.slices else source


class _Inliner(ast.NodeTransformer):
    def __init__(self):
        self.slices = {}

    def visit_Assign(self, node):
        match self.generic_visit(node):
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Subscript(slice=subscripts)):
                if any(isinstance(part, ast.Slice) for part in ast.walk(subscripts)):
                    self.slices[name] = node.value
                    return ast.Pass()
        return node

    def visit_Name(self, node):
        return self.slices.get(node.id, node) if isinstance(node.ctx, ast.Load) else node
