"""The life of a rank that we started, from the fork to its end.

`main.py` has the outline. A rank takes over its process (`process.py`), joins the world
(`joining.py`), runs a body (`bodies.py`), and does what Python does at exit (`exiting.py`). It then
stays alive until its peers are done. Under `--dist-reuse` it may go on to another world
(`reuse.py`).
"""
