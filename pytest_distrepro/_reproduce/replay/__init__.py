"""Turns a recorded run into a script that reissues its calls, and needs only torch.

`schedule.py` chooses the calls, `script.py` writes them as code, and `notes.py` says what to
expect of the result.
"""
