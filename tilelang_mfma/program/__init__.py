"""Reads a kernel into one model: its nodes, what each touches, and which threads run it."""
