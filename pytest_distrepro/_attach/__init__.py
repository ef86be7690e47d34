"""The part of `distrepro watch` that runs inside a job which someone else launches.

`startup/` is put on the job's PYTHONPATH, and waits for a call of `init_process_group`. From then
on the process is a `member` of a world, and writes its events to the node's `spool`.
"""
