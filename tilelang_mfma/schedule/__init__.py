"""Software pipelining: orders the steps of a loop's iteration. It knows no TIR and no kernel.

A schedule is a list of events that the loop repeats, and that list is its steady state. An event's
lead is the number of iterations by which it runs ahead. `dependences.py` finds what must stay in
order, `overlap.py` orders the MFMAs and the vector work, `orders.py` adds the LDS reads, prefetches
and barriers, and `expansion.py` derives the prologue and the epilogue.
"""
