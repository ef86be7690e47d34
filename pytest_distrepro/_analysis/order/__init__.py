"""Works out which calls can ever end, given what each one is queued behind.

The proof of a deadlock and the prediction of a jam both ask this question.
"""
