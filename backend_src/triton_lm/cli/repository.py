"""Changes a model repository that a Triton may be reading.

Triton takes every folder in a repository for a model, hidden or not. So new directories are
written beside the repository, and each then takes the place of the old one in a single step.
"""

import ctypes
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from ..api.errors import SetupError
from .signals import stopping_on_signals

SCRATCH_PREFIX = ".stamping-"
_AT_FDCWD = -100  # this and the next are from Linux's headers
_RENAME_EXCHANGE = 2
_DEFAULT_ACL = "system.posix_acl_default"


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Whether the folder's lock was taken. The kernel frees it however its holder ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        taken = False
        with suppress(OSError):  # it is held, or this file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            taken = True
        yield taken
    finally:
        os.close(descriptor)


def clear_leftovers(repository: Path) -> None:
    """Remove the scratch folders of builds that were killed. A running build holds its lock."""
    with suppress(OSError), locked(repository):
        for parent, prefix in ((repository, SCRATCH_PREFIX), _beside(repository)):
            for folder in list(parent.glob(f"{glob.escape(prefix)}*")):
                with suppress(OSError), locked(folder, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder)


@contextmanager
def scratch_for(repository: Path) -> Iterator[Path]:
    """A folder from which a rename reaches the repository. Failure leaves no new folder."""
    created = [folder for folder in (repository, *repository.parents) if not folder.exists()]
    try:
        repository.mkdir(parents=True, exist_ok=True)
        clear_leftovers(repository)
        with stopping_on_signals(), ExitStack() as stack:
            with locked(repository):  # so that nobody clears the folder before it has its lock
                scratch = _make_scratch(repository)
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                stack.enter_context(locked(scratch))
            yield scratch
    except BaseException as error:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError):
            raise SetupError(f"cannot write to {str(repository)!r} ({error})") from None
        raise


def swap_in(paths: list[Path], scratch: Path, repository: Path) -> None:
    """Make each path in the repository what it is in `scratch`, or absent. It is all or none."""
    with ExitStack() as undo:
        for path in paths:
            new = scratch / path
            old = repository / path
            if new.exists():
                # Triton reloads only a version that is newer than the one it has, and that one
                # may come from a build that started after this one.
                for folder in (new, *new.glob("[0-9]*")):
                    os.utime(folder)
            _exchange(new, old)
            undo.callback(_exchange, new, old)
        undo.pop_all()


def _beside(repository: Path) -> tuple[Path, str]:
    real = repository.resolve()
    return real.parent, f".{real.name}{SCRATCH_PREFIX}"


def _make_scratch(repository: Path) -> Path:
    """Beside the repository, or inside it if that fails.

    It fails for a mount point, a read-only parent, and a setgid group that the user is not in.
    """
    parent, prefix = _beside(repository)
    with suppress(OSError), ExitStack() as undo:
        scratch = Path(mkdtemp(prefix=prefix, dir=parent))
        undo.callback(shutil.rmtree, scratch)
        _copy_inheritance(repository, scratch)
        # Only a rename reveals a bind mount. Triton ignores a plain file.
        (scratch / "probe").touch()
        (scratch / "probe").rename(repository / f"{SCRATCH_PREFIX}probe").unlink()
        undo.pop_all()
        return scratch
    return Path(mkdtemp(prefix=SCRATCH_PREFIX, dir=repository))


def _copy_inheritance(repository: Path, scratch: Path) -> None:
    """Make new files in `scratch` get the group and ACL that they would get in the repository."""
    wanted = repository.stat()
    setgid = wanted.st_mode & stat.S_ISGID
    if setgid:
        os.chown(scratch, -1, wanted.st_gid)
    if scratch.stat().st_mode & stat.S_ISGID != setgid:  # a non-member's chmod would clear it
        scratch.chmod(stat.S_IRWXU | setgid)
    if _has_default_acl(repository):
        os.setxattr(scratch, _DEFAULT_ACL, os.getxattr(repository, _DEFAULT_ACL))
    elif _has_default_acl(scratch):
        os.removexattr(scratch, _DEFAULT_ACL)


def _has_default_acl(folder: Path) -> bool:
    with suppress(OSError):  # this file system has no extended attributes
        return _DEFAULT_ACL in os.listxattr(folder)
    return False


def _exchange(staged: Path, served: Path) -> None:
    """Trade the places of two folders or files, of which one may be absent."""
    if not served.exists():
        staged.rename(served)
    elif not staged.exists():
        served.rename(staged)
    elif not _exchange_atomically(staged, served):
        aside = served.rename(staged.with_name(".aside"))  # no model's name starts with a dot
        try:
            staged.rename(served)
        except BaseException:
            aside.rename(served)
            raise
        aside.rename(staged)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """False where the system cannot, as on NFS. Python has no binding for this call."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0
