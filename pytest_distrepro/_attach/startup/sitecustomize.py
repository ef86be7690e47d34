"""Python runs this as it starts. It waits for `init_process_group`, and runs the user's own module.

Every interpreter below `distrepro watch` or below a rank pays for this file, and may be of any
version. So it imports nothing that Python has not loaded already, until a process joins a world.
"""

import os
import sys

_C10D = "torch.distributed.distributed_c10d"
_PACKAGE = "pytest_distrepro"
_HERE = __file__.rpartition(os.sep)[0]
_BELOW_A_RANK = "DISTREPRO_BELOW_A_RANK"
_SPOOL = os.environ.get("DISTREPRO_SPOOL")


def _find_on(path, name):
    """Find a module as `importlib` would, which may not have been imported yet."""
    return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, path)


def _load(spec):
    module = sys.modules["_frozen_importlib"].module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)


class _C10dFinder:
    """Adds a step to the import of c10d, so that whoever imports from it gets the wrapper."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != _C10D:
            return None
        spec = _find_on(path, name)
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                _wait_for_a_world(module)
                if _SPOOL:
                    _note_prefixes(module.PrefixStore)

            spec.loader.exec_module = exec_module
        return spec


def _wait_for_a_world(c10d):
    """Wrap `init_process_group`, so that its first call loads the recorder."""
    import atexit
    import functools

    original = c10d.init_process_group
    member = None  # The module `_attach.member`, once it has been loaded.

    @functools.wraps(original)
    def init_process_group(*args, **kwargs):
        __tracebackhide__ = True
        nonlocal member
        if os.environ.get(_BELOW_A_RANK):  # The plugin has a recorder of its own there.
            _tell_the_rank()
        elif member is None:
            member = _member_module()
        if member is None:
            return original(*args, **kwargs)
        return member.join(_SPOOL, original, args, kwargs)

    c10d.init_process_group = init_process_group
    # Registered this early, it runs after the program's own handlers, which may still communicate.
    atexit.register(lambda: member and member.leave())


def _note_prefixes(prefix_store):
    """Note the prefix of each `PrefixStore` as it is made, since torch does not show it later.

    Worlds that share a store differ only in their prefix.
    """
    import functools
    import weakref

    original = prefix_store.__init__
    prefixes = weakref.WeakKeyDictionary()

    @functools.wraps(original)
    def __init__(self, *args, **kwargs):
        __tracebackhide__ = True
        original(self, *args, **kwargs)
        given = dict(zip(("prefix", "store"), args), **kwargs)  # noqa: B905 (any version)
        try:
            prefixes[self] = f"{prefixes.get(given['store'], '')}{given['prefix']}/"
        except (KeyError, TypeError):
            return  # A store that cannot be hashed is told by its address alone.

    prefix_store.__init__ = __init__
    prefix_store._distrepro_prefixes = prefixes  # noqa: SLF001 (it is ours)


def _tell_the_rank():
    """Let the test's rank above this process know of a process group that it cannot record."""
    try:
        with open(os.environ[_BELOW_A_RANK], "a") as file:
            print(os.getpid(), file=file)
    except OSError:
        return  # Its test is over.


def _member_module():
    """Import `_attach.member`, or warn and return None.

    It comes from the watcher's copy of the package, which the job's environment may lack.
    """
    try:
        if _PACKAGE not in sys.modules:
            _load(_find_on([_HERE.rsplit(os.sep, 3)[0]], _PACKAGE))
        from pytest_distrepro._attach import member
    except Exception as error:
        try:
            os.chmod(f"{_SPOOL}/may-warn", 0o400)  # As in `spool.warn_once`, which is out of reach.
            os.unlink(f"{_SPOOL}/may-warn")
            print(
                f"distrepro: warning: {sys.executable} cannot load the recorder ({error!r})."
                " The job goes on, unwatched.",
                file=sys.stderr,
            )
        except OSError:
            pass
        return None
    return member


def _start():
    """Take this folder off the path, wait for c10d, and run the `sitecustomize` that we shadow."""
    # Whatever came before this folder on the path has run already, or has passed on to it.
    later = sys.path[sys.path.index(_HERE) + 1 :] if _HERE in sys.path else []
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if _SPOOL or os.environ.get(_BELOW_A_RANK):
        sys.meta_path.insert(0, _C10dFinder)
    shadowed = _find_on([entry for entry in later if entry != _HERE], __name__)
    if shadowed and shadowed.loader:
        _load(shadowed)


_start()
