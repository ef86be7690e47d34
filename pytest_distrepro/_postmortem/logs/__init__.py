"""Reads a job's logs as a timeline of launches and processes.

A log goes through four steps:

1. `scan` reads one file into a list of entries. `passages` skips what cannot matter. Then `output`
   reads errors and progress line by line, `watchdog` reads how far each rank's calls had come,
   and `launchers` reads what a launcher says of the job.
2. `launches` cuts each file where another launch begins, and joins the parts that belong to one.
3. `ranks` works out whose each entry of a launch is, and `endings` which errors ended a process.
4. `evidence` makes the `Run` that the rules are given, with the groups that `groups` infers.
"""
