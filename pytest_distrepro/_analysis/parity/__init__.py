"""Compares the training logs of N ranks with the log of one. It only reads their arrays.

`pairing` finds which elements of the N ranks' parts are which of the one rank's, with the help of
`searching`. `distances` measures how far their gradients and updates lie apart, and `tolerances`
says how far they may. `samples` tells whether both runs had the same data, and plans how to feed
it to the one rank.
"""
