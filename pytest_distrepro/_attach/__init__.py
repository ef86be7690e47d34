"""The part of `distrepro watch` that runs inside a job which someone else launches.

The watcher puts `startup/` on the job's PYTHONPATH, so every Python process runs the
`sitecustomize` in it. That waits for a call of `init_process_group`. From then on the process is a
`member` of a world. It records its calls as a test's rank does, and writes the events on a `tape`
in its node's `spool`. Its `rendezvous` says which world it belongs to, and `endings` how it ended.
"""
