"""Proved types, shapes and small integer values.

A dimension is a number or a polynomial over symbols. A symbol is one axis of one input, an unknown,
or a function of other dimensions, such as `min`, floor division or broadcasting. The contents of
small integer tensors are followed in the same terms, which is how shape arithmetic folds while
dimensions stay dynamic. docs/patterns.md lists what the proofs assume.
"""
