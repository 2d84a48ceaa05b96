"""Index algebra: who holds an element, where it lies in LDS, and what reaching it costs."""
