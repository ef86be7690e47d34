"""Writes down the weights and gradients of a program's first steps, for parity to compare.

Unlike the rest of the recorder, this waits for the GPU and changes the program: it switches dropout
off, and may replace weights and samples. So it only ever runs in reruns made for the purpose.

`recorder` has the hooks. `shards` reads and writes a rank's part of a parameter, and `inventory`
finds those parts and names them. `passes` notes what goes into each step, `samples` follows the
data loaders, `clipping` notes by how much gradients are clipped, and `dropout` switches that off.
"""
