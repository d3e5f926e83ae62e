"""A copy-on-write view of the file system, which all processes of a dry run share.

Before an entry of a real folder first changes, the folder gets a *shadow* in the temporary folder,
with a *stub* for each entry: a symbolic link to the real one. From then on the shadow stands for
the folder. So deleting or renaming an entry only touches its stub, and writing to a file first
puts a copy in the stub's place.

Each shadow comes into being in one atomic step, so processes need no lock. This module reaches
the real files through `posix`, whose functions stay as they are while those of `os` lead here.
"""

import errno
import io
import os
import posix
import shutil
import stat
from contextlib import suppress
from typing import Any, NamedTuple

_STUB = "/././."  # the start of a stub's target, which tells it from the script's own links
_SHADOW = "/.hooklog-shadow/entries"
_MAX_LINKS = 40


class Destination(NamedTuple):
    """Where a path leads."""

    folder: str  # the folder that lists it: a real one, or one of the dry run's
    name: str
    path: str  # the real file or folder, or the dry run's
    moved: bool  # whether that differs from where the path would lead outside the dry run


class Overlay:
    """The view whose changes are kept under `root`. Only paths under it are given for writing."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._shadows = f"{root}/folders"
        # Paths to folders are resolved once, and again after any process has removed something.
        self._folders: dict[tuple[str, str], tuple[int, Destination]] = {}
        self._removals = f"{root}/removals"  # grows by a byte for each
        self.note_removal()

    def note_removal(self) -> None:
        """Tell all processes that an entry was deleted or renamed."""
        with io.FileIO(self._removals, "a") as file:
            file.write(b".")

    def owns(self, path: str) -> bool:
        """Whether a `Destination.path` is in the temporary folder, or is a device or the like."""
        return f"{path}/".startswith(f"{self.root}/") or _is_system(path)

    def find(self, given: Any, dir_fd: int | None = None, *, follow: bool = True) -> Destination:
        """Resolve a path or a descriptor as the system would, but through the shadows."""
        if isinstance(given, int):
            return self.find(".", given)
        if not (path := os.fsdecode(given)):
            raise failure(errno.ENOENT)
        start = "/" if path.startswith("/") else path_of(dir_fd)
        head, _, name = path.rpartition("/")
        removals = posix.stat(self._removals).st_size
        found_at, folder = self._folders.get((start, head), (None, None))
        if folder is None or found_at != removals:
            folder = self._walk(Destination(start, ".", start, moved=False), head.split("/"))
            if posix.access(folder.path, os.F_OK):
                self._folders[start, head] = removals, folder
        return self._walk(folder, [name], follow=follow)

    def _walk(self, place: Destination, names: list[str], *, follow: bool = True) -> Destination:
        links = 0
        while names:
            name = names.pop(0)
            if name in ("", "."):
                continue
            after = self._step(place, name)
            is_followed = (follow or names) and not _is_system(after.path)
            if is_followed and (target := _link_target(after.path)):
                links += 1
                if links > _MAX_LINKS:
                    raise failure(errno.ELOOP)
                names[:0] = target.split("/")
                start = "/" if target.startswith("/") else place.path
                after = Destination(start, ".", start, after.moved)
            place = after
        return place

    def _step(self, place: Destination, name: str) -> Destination:
        """The entry `name` of the folder at `place`. A stub gives the real entry."""
        if name == ".." and not _is_system(place.path):
            parent = os.path.dirname(place.path)
            seen = self.as_seen(parent) if parent.endswith(_SHADOW) else parent
            return Destination(seen, ".", seen, place.moved or seen != parent)
        listing = self.listing(place.path)
        entry = f"{listing.rstrip('/')}/{name}"
        if self.owns(listing) and (target := _link_target(entry)).startswith(_STUB):
            entry = target.removeprefix(_STUB)
        is_elsewhere = entry != f"{place.path.rstrip('/')}/{name}"
        return Destination(place.path, name, entry, place.moved or is_elsewhere)

    def as_seen(self, path: str) -> str:
        """The name by which the script knows a file or folder in a shadow."""
        if _SHADOW not in path:
            return path
        return path.removeprefix(self._shadows).replace(_SHADOW, "", 1) or "/"

    def listing(self, folder: str) -> str:
        """The folder's shadow, or the folder itself if it has none."""
        shadow = self._shadow_path(folder)
        return shadow if posix.access(shadow, os.F_OK) else folder

    def entry(self, place: Destination) -> str:
        """The name to create, delete or rename for `place`. It may be a stub."""
        if _is_system(place.path):
            return place.path
        shadow = self._make_shadow(place.folder)
        if shadow != place.folder and not posix.access(place.folder, os.W_OK):
            raise failure(errno.EACCES)
        return f"{shadow}/{place.name}"

    def writable(self, place: Destination, *, keep: bool = True) -> str:
        """The path to write to for `place`. With `keep`, it has the real file's content."""
        if self.owns(place.path):
            return place.path
        kind = file_type(place.path)
        if kind is None:
            return self.entry(place)
        if kind == stat.S_IFDIR:
            return self._make_shadow(place.path)
        if kind not in (stat.S_IFREG, stat.S_IFLNK):
            return place.path  # a pipe or a socket holds nothing
        entry = f"{self._make_shadow(place.folder)}/{place.name}"
        draft = self._new_name()
        if kind == stat.S_IFLNK:
            posix.symlink(posix.readlink(place.path), draft)
        else:
            posix.link(self._copy(place.path, keep), draft)
        posix.rename(draft, entry)
        return entry

    def _shadow_path(self, folder: str) -> str:
        return f"{self._shadows}{folder.rstrip('/')}{_SHADOW}"

    def _make_shadow(self, folder: str) -> str:
        """The folder's shadow, which is made if need be. The dry run's own folders need none."""
        if self.owns(listing := self.listing(folder)):
            return listing
        shadow = self._shadow_path(folder)
        draft = self._new_name()
        os.makedirs(f"{draft}/entries")
        make_stubs(folder, f"{draft}/entries")
        os.makedirs(shadow.removesuffix(_SHADOW), exist_ok=True)
        try:
            posix.rename(draft, os.path.dirname(shadow))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another process was quicker
                raise
        return shadow

    def _copy(self, path: str, keep: bool) -> str:
        """The one copy of a real file. Ranks that ask at the same time get the same."""
        real = posix.stat(path)
        copy = f"{self.root}/copy-{real.st_dev}-{real.st_ino}"
        if file_type(copy):
            return copy
        draft = self._new_name()
        with io.FileIO(path if keep else os.devnull) as source, open(draft, "xb") as target:
            shutil.copyfileobj(source, target)
        posix.chmod(draft, stat.S_IMODE(real.st_mode))
        posix.utime(draft, ns=(real.st_atime_ns, real.st_mtime_ns))
        with suppress(FileExistsError):
            posix.link(draft, copy)
        posix.unlink(draft)
        return copy

    def _new_name(self) -> str:
        return f"{self.root}/draft-{os.urandom(8).hex()}"


def make_stubs(folder: str, shadow: str) -> None:
    """Give `shadow` a stub for each entry of the real `folder`."""
    for name in posix.listdir(folder):
        posix.symlink(f"{_STUB}{folder.rstrip('/')}/{name}", f"{shadow}/{name}")


def failure(number: int) -> OSError:
    """The error that the system gives under this number."""
    return OSError(number, os.strerror(number))


def file_type(path: str) -> int | None:
    """The type of the file at `path` itself, such as `stat.S_IFDIR`, or None if there is none."""
    try:
        return stat.S_IFMT(posix.lstat(path).st_mode)
    except FileNotFoundError:
        return None


def path_of(descriptor: int | None) -> str:
    """The path of an open file or folder or, for None, of the current folder."""
    if descriptor is None:
        return posix.getcwd()
    posix.fstat(descriptor)  # raises for one that is closed
    if link := _link_target(f"/proc/self/fd/{descriptor}"):
        return link
    import fcntl

    macos_get_path = 50
    return os.fsdecode(fcntl.fcntl(descriptor, macos_get_path, bytes(1024)).rstrip(b"\0"))


def _is_system(path: str) -> bool:
    is_special = path.startswith(("/dev/", "/proc/", "/sys/"))
    return is_special and not f"{path}/".startswith("/dev/shm/")


def _link_target(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""
