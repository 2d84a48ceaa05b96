"""Draws TileLang's own pictures of layouts, from our plan."""

from __future__ import annotations

from tilelang.backend.pass_pipeline import pipeline_utils as options
from tvm import IRModule, tirx

from tilelang_mfma.layout.tir import to_fragment
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.program.kernel import LAYOUTS
from tilelang_mfma.program.launch import ROOT


def draw_layouts(plan: Plan) -> None:
    """Prints and plots each of the user's fragments, if the pass configuration asks for that."""
    if not options.should_enable_layout_visual():
        return
    own = (b for b in plan.program.kernel.root.alloc_buffers if b in plan.fragments)
    layouts = {buffer: to_fragment(plan.fragments[buffer]) for buffer in own}
    block = tirx.SBlock([], [], [], ROOT, tirx.Evaluate(0), annotations={LAYOUTS: layouts})
    options.LayoutVisual(IRModule({"main": tirx.PrimFunc([], tirx.SBlockRealize([], True, block))}))
