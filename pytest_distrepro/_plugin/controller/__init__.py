"""What runs in the pytest that the user started.

`hooks.py` notices a `dist` test, and `proxy.py` takes the place of its body. `worlds.py` runs the
world and raises its verdict, and `summary.py` puts that on pytest's report. `dist_run` enters at
`worlds.py`. The other modules each make one feature of pytest or of a plugin work across ranks.
"""
