"""Follows the models that a program trains, and sends digests of their parameters.

The hooks arrive in `lifetimes` and `steps`, which decide when to look at a model. `registry` knows
which models there are, and `declarations` which ranks share each parameter. `reader` has what they
all need, and `snapshots` makes and sends what a look yields.
"""
