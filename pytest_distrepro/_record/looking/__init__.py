"""Answers the supervisor's requests for a rank's state, on a thread that the program never uses.

One such request and its answer are called a *look*.
"""
