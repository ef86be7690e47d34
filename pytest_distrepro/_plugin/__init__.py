"""The pytest side of the package.

A `dist` test lives in two kinds of pytest. The *controller* is the one that the user started: it
collects the test, starts a world for it, and reports the verdict. A *worker* is the pytest in a
template, whose forks are the ranks: each runs the test's fixtures and body. The modules at this
level, such as the options and the marker, serve both.
"""
