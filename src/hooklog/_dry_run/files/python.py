"""Redirects `open` and the functions of `os` through the overlay.

`pathlib`, `shutil`, NumPy and most other libraries are built on these.
"""

import errno
import os
import posix
import stat
import sys
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

from hooklog._dry_run.files.overlay import Destination, Overlay, failure, file_type, path_of
from hooklog._dry_run.patching import Function

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READS = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr", "chdir")
_CHANGES = ("chmod", "chown", "chflags", "utime", "truncate", "setxattr", "removexattr")


def install(overlay: Overlay) -> None:
    """Replace the functions, also where a module has taken hold of them already."""
    files = _Files(overlay)
    functions: dict[str, Function] = {
        **dict.fromkeys(_READS, files.read),
        **dict.fromkeys(("lstat", "readlink"), partial(files.read, follow=False)),
        **dict.fromkeys((*_CHANGES, "fchmod", "fchown"), files.change),
        **dict.fromkeys(("lchmod", "lchown", "lchflags"), partial(files.change, follow=False)),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), files.create),
        **dict.fromkeys(("remove", "unlink"), files.remove),
        **dict.fromkeys(("rename", "replace"), files.rename),
        **dict.fromkeys(("getcwd", "getcwdb"), files.getcwd),
    }
    for name in ("open", "rmdir", "link", "symlink", "listdir", "scandir"):
        functions[name] = getattr(files, name)
    stand_ins = [_StandIn("io", open, _open), _StandIn("os.path", os.path.realpath, files.realpath)]
    for name in functions.keys() & dir(os):
        stand_ins.append(_StandIn("os", getattr(os, name), functions[name]))
    for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supporting.update([stand_in for stand_in in stand_ins if stand_in.original in supporting])
    by_original = {id(stand_in.original): stand_in for stand_in in stand_ins}
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "_io"):
            # In some versions of Python, classes of `pathlib` and `glob` hold such functions too.
            _replace(module, by_original, in_classes=name in ("pathlib", "glob"))


def _replace(owner: object, stand_ins: dict[int, Any], in_classes: bool = False) -> None:
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        original = value.__func__ if type(value) is staticmethod else value
        if id(original) in stand_ins:
            setattr(owner, name, stand_ins[id(original)])
        elif in_classes and isinstance(value, type):
            _replace(value, stand_ins)


class _StandIn:
    """Calls `function` with the original. Like a built-in function, it never becomes a method."""

    def __init__(self, module: str, original: Function, function: Function) -> None:
        update_wrapper(self, original)
        self.__module__ = module
        self.original = original
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(self.original, *args, **kwargs)
        except OSError as error:
            if args and isinstance(args[0], str | bytes | os.PathLike):
                error.filename = os.fspath(args[0])  # and not a path in the temporary folder
            raise

    def __reduce__(self) -> str:
        return self.original.__name__


def _open(original: Function, *args: Any, opener: Function | None = None, **options: Any) -> Any:
    """Open through the redirected `os.open`. The file keeps the name that the script gave."""
    opener = next(iter(args[7:]), opener)  # it is the eighth parameter
    return original(*args[:7], opener=opener or partial(os.open, mode=0o666), **options)


class _Files:
    """Each method takes a function of `os`, and then that function's arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self.find = overlay.find

    def read(
        self, original: Function, path: Any, *args: Any, follow: bool = True, **options: Any
    ) -> Any:
        if not isinstance(path, int) and os.fspath(path):
            follow = options.get("follow_symlinks", follow)
            place = self.find(path, options.get("dir_fd"), follow=follow)
            path = _typed_like(path, place.path) if place.moved else path
        return original(path, *args, **options)

    def change(
        self, original: Function, path: Any, *args: Any, follow: bool = True, **options: Any
    ) -> Any:
        if isinstance(path, int):
            # A real file is open only for reading. A new mode or time for it is left out.
            is_real = path_of(path).startswith("/") and not self.overlay.owns(path_of(path))
            return None if is_real else original(path, *args, **options)
        follow = options.get("follow_symlinks", follow)
        place = self.find(path, options.get("dir_fd"), follow=follow)
        return original(self.overlay.writable(place), *args, **options)

    def open(
        self, original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> Any:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & _WRITES:
            return self.read(original, path, flags, mode, follow=follow, dir_fd=dir_fd)
        place = self.find(path, dir_fd, follow=follow)
        if file_type(place.path) == stat.S_IFREG:
            if flags & os.O_EXCL:
                raise failure(errno.EEXIST)
            if flags & _WRITES != os.O_CREAT and not posix.access(place.path, os.W_OK):
                raise failure(errno.EACCES)
        return original(self.overlay.writable(place, keep=not flags & os.O_TRUNC), flags, mode)

    def create(self, original: Function, path: Any, *args: Any, **options: Any) -> None:
        original(self._new_entry(path, options.get("dir_fd")), *args, **options)

    def symlink(self, original: Function, src: Any, dst: Any, *_: bool, **options: Any) -> None:
        original(src, self._new_entry(dst, options.get("dir_fd")))

    def link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        follow = options.get("follow_symlinks", True)
        source = self.find(src, options.get("src_dir_fd"), follow=follow)
        entry = self._new_entry(dst, options.get("dst_dir_fd"))
        original(self.overlay.writable(source), entry, **options)

    def remove(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        place = self.find(path, dir_fd, follow=False)
        if _is_folder(place):
            raise failure(errno.EISDIR)
        original(self.overlay.entry(place))
        self.overlay.note_removal()

    def rmdir(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        place = self.find(path, dir_fd, follow=False)
        if not _is_folder(place):
            raise failure(errno.ENOTDIR)
        if posix.listdir(self.overlay.listing(place.path)):
            raise failure(errno.ENOTEMPTY)
        remove = original if self.overlay.owns(place.path) else posix.unlink  # a stub is a link
        remove(self.overlay.entry(place))
        self.overlay.note_removal()

    def rename(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        src, dst = os.fsdecode(src).rstrip("/"), os.fsdecode(dst).rstrip("/")
        source = self.find(src, options.get("src_dir_fd"), follow=False)
        target = self.find(dst, options.get("dst_dir_fd"), follow=False)
        is_folder = _is_folder(source)
        if source.path == target.path:
            return
        # A stub is a link whatever it stands for, so the system cannot check these.
        if self.overlay.as_seen(target.path).startswith(f"{self.overlay.as_seen(source.path)}/"):
            raise failure(errno.EINVAL)
        if is_folder and file_type(target.path):
            os.rmdir(dst, dir_fd=options.get("dst_dir_fd"))
        elif file_type(target.path) == stat.S_IFDIR:
            raise failure(errno.EISDIR)
        original(self.overlay.entry(source), self.overlay.entry(target))
        self.overlay.note_removal()

    def realpath(self, original: Function, filename: Any, **options: Any) -> Any:
        """A shortcut for untouched files. The original looks up each part, which slows imports."""
        if isinstance(filename, str) and not any(options.values()):
            with suppress(OSError):
                place = self.find(filename)
                if not place.moved and not self.overlay.owns(place.path):
                    return place.path
        return original(filename, **options)

    def getcwd(self, original: Function) -> Any:
        folder = original()
        return _typed_like(folder, self.overlay.as_seen(os.fsdecode(folder)))

    def listdir(self, original: Function, path: Any = None) -> Any:
        folder = self.find("." if path is None else path).path
        return original(_typed_like(path, self.overlay.listing(folder)))

    def scandir(self, original: Function, path: Any = None) -> Any:
        given = "." if path is None else path
        place = self.find(given)
        if not place.moved and self.overlay.listing(place.path) == place.path:
            return original(path)
        return _Scan(partial(_Entry, given), os.listdir(given))

    def _new_entry(self, path: Any, dir_fd: int | None) -> str:
        place = self.find(path, dir_fd, follow=False)
        if file_type(place.path):
            raise failure(errno.EEXIST)
        return self.overlay.entry(place)


def _is_folder(place: Destination) -> bool:
    """Whether `place` is a folder. Raises if there is nothing."""
    return stat.S_ISDIR(posix.lstat(place.path).st_mode)


def _typed_like(given: Any, path: str) -> str | bytes:
    """`path`, as bytes if the script gave bytes."""
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    return os.fsencode(path) if isinstance(given, bytes) else path


class _Entry:
    """Like `os.DirEntry`, which would show a stub as the link that it is."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self.stat = partial(os.stat, self.path, dir_fd=folder if isinstance(folder, int) else None)
        self.is_dir = partial(self._is, stat.S_IFDIR)
        self.is_file = partial(self._is, stat.S_IFREG)
        self.is_symlink = partial(self._is, stat.S_IFLNK, follow_symlinks=False)

    def __fspath__(self) -> Any:
        return self.path

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: int, *, follow_symlinks: bool = True) -> bool:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        except FileNotFoundError:
            return False


class _Scan(map):  # type: ignore[type-arg]
    """What `os.scandir` returns: an iterator that is also a context."""

    def __enter__(self) -> "_Scan":
        return self

    def close(self, *_: object) -> None:
        """It holds nothing open."""

    __exit__ = close
