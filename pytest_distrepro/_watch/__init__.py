"""`distrepro watch`: follows a job that someone else launches, on one node or on many.

    ranks --spool--> relay --tape--> state --> builder --> monitor --> announcer
          <--------- relay <--tape-------------- requests <---'
    '----- on every node -----'      '------ on one node, the coordinator ------'

Each node's `watcher` runs the user's `command`, and beside it a `node` loop. The loop relays what
the ranks write to the node's spool into the `folder` that all nodes share.

One of the nodes is also the `coordinator`. It sorts the processes of all nodes into worlds, and
gives each world the builder and the supervisor that a test has. It saves its `state` now and then,
so that any node can take over, and so that `distrepro explain` can read the job at any time.

`_attach.spool` and `_attach.tape` describe the files through which all of this flows.
"""
