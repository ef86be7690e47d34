"""Plain data that all other packages share. Nothing here imports torch.

Read the modules in the order in which a call passes through them:

- `records`: what a rank did, such as one `Collective`.
- `channel`: the events in which a rank sends that to its supervisor.
- `run`: all that is known of one world, with a `RankLog` for each rank.
- `findings`: what the rules find in a run.
- `verdicts`: the same in words, and `errors`, the exceptions that carry them.

`spec` says what world to start, and `backends` how gloo and NCCL differ.
"""
