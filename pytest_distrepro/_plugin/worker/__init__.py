"""What runs in a template and in its ranks.

The controller sends the callables in `jobs.py`. They start a pytest session in the template
(`session.py`), collect a module in it, and run one item in each rank. `relay.py` reports back.
"""
