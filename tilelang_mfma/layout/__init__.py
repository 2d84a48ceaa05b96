"""Index algebra: which thread holds an element, where it lies in LDS, and what an access costs."""
