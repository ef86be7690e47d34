"""Forks fresh ranks from templates: processes that have done their imports.

Importing torch takes seconds, and a fork takes milliseconds. pytest itself is never forked, as it
has run other tests. Take two tests of `test_a.py`, each on 4 ranks:

    pytest                                    client.py
     |- guard - template 1 - ranks 0 and 2    cleanup.py, server.py
     `- guard - template 2 - ranks 1 and 3

1. While pytest collects, it starts both templates, which import torch. They differ in
   `PYTHONHASHSEED`, so that sets iterate in different orders, as they do under torchrun.
2. For the first test it sends `Load`, and each template imports `test_a.py`. It answers `Loaded`.
3. It sends `Start` for each rank. The template forks, and the child becomes that rank. From here
   on the rank and pytest talk through files. The template only says if a rank has `Exited`.
4. With the verdict in, it sends `End`. The templates kill their ranks and echo it.
5. The second test needs only steps 3 and 4. It gets templates of its own if it sets a variable
   that is read on import, such as `TORCH_DISTRIBUTED_DEBUG`.

Had `test_a.py` started a thread or read `RANK` on import, a fork would differ from a real rank.
`Loaded` then says why (safety.py), and each rank starts as a new process that does its own imports.

A guard runs none of the user's code. It waits for pytest to end, even by SIGKILL, and then kills
all that is below it.
"""
