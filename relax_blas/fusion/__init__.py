"""Fusions: one generated kernel for each group of operators that no backend has taken.

`reading` turns each operator's kernel into a `Fusion` of one store. `grouping` inlines and merges
those, `splitting` divides the ones that would leave the device idle, and `gpu` and `cpu` give
each its loops. transform/fusing.py applies all that to a module.
"""
