"""Gives the overlay's paths to libraries that do not open their files through Python."""

import os
import shutil
import sys
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from hooklog._dry_run.files.overlay import Overlay
from hooklog._dry_run.patching import Function, intercept, intercept_if_present

_Row = tuple[str, int, str, str]

# For each module: its functions, with the position and name of the path, and the method of `_Paths`
# that stands for what they do with it. With "by_mode", the next argument tells. A function that a
# version lacks is left out.
FUNCTIONS: dict[str, list[_Row]] = {
    # For code that the script has written or downloaded.
    "importlib.machinery": [("SourceFileLoader.get_data", 1, "path", "read")],
    "io": [("open_code", 0, "path", "read")],
    "_sqlite3": [("connect", 0, "database", "database")],
    "torch.serialization": [("load", 0, "f", "read")],
    "torch.jit._serialization": [("load", 0, "f", "read")],
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "", "replace"),
        ("_C.PyTorchFileReader.__init__", 1, "", "read"),
        ("_C.ScriptModule.save", 1, "filename", "replace"),
        ("distributed.FileStore.__init__", 1, "file_name", "update"),
        ("autograd.profiler.profile.export_chrome_trace", 1, "path", "replace"),
    ],
    "safetensors": [
        ("serialize_file", 1, "filename", "replace"),
        ("safe_open", 0, "filename", "read"),
    ],
    "h5py": [("File.__init__", 1, "name", "by_mode")],
    "cv2": [("imwrite", 0, "filename", "replace"), ("imread", 0, "filename", "read")],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", "replace"),
        ("Tokenizer.from_file", 0, "path", "read"),
        ("models.Model.save", 1, "folder", "vocabulary"),
    ],
    "pyarrow": [
        ("memory_map", 0, "path", "by_mode"),
        ("OSFile", 0, "path", "by_mode"),
        ("input_stream", 0, "source", "read"),
    ],
    "pyarrow.parquet.core": [
        ("ParquetWriter.__init__", 1, "where", "replace"),
        ("read_table", 0, "source", "read"),
    ],
    "tensorboard.summary.writer.event_file_writer": [
        ("EventFileWriter.__init__", 1, "logdir", "folder")
    ],
    "tensorflow.python.ops.summary_ops_v2": [("create_file_writer_v2", 0, "logdir", "folder")],
    "tensorflow.python.saved_model.save": [("save", 1, "export_dir", "empty_folder")],
    "tensorflow.python.saved_model.load": [("load", 0, "export_dir", "read")],
    "tensorflow.python.lib.io.file_io": [
        ("FileIO.__init__", 1, "name", "by_mode"),
        ("file_exists_v2", 0, "path", "read"),
        ("recursive_create_dir_v2", 0, "path", "folder"),
    ],
    # Keras reaches a bucket through TensorFlow or Orbax.
    "keras.src.saving.saving_api": [
        ("save_model", 1, "filepath", "url"),
        ("save_weights", 1, "filepath", "url"),
        ("load_model", 0, "filepath", "read"),
        ("load_weights", 1, "filepath", "read"),
    ],
    "keras.src.callbacks": [
        ("BackupAndRestore.__init__", 1, "backup_dir", "url"),
        ("CSVLogger.__init__", 1, "filename", "url"),
        ("ModelCheckpoint.__init__", 1, "filepath", "url"),
        ("TensorBoard.__init__", 1, "log_dir", "url"),
        ("OrbaxCheckpoint.__init__", 1, "directory", "folder"),
    ],
}
_BY_MODE = {None: "read", "r": "read", "rb": "read", "w": "replace", "wb": "replace"}
_NOT_REMOTE = {"file", "local", "memory", "abstract", "zip", "tar", "dir"}
_REMOTE_CHANGES = ["mkdir", "makedirs", "mkdirs", "rmdir", "rm", "rm_file", "mv", "copy", "cp_file"]
_REMOTE_CHANGES += ["put", "put_file", "touch"]


class _Paths:
    """Each method gives the path to use in place of the script's."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def read(self, path: str) -> str:
        if "://" in path:
            return self.stand_in(path) if os.path.isfile(self.stand_in(path)) else path
        place = self._overlay.find(path)
        return place.path if place.moved else path

    def replace(self, path: str) -> str:
        return self._overlay.writable(self._overlay.find(self.url(path)), keep=False)

    def update(self, path: str) -> str:
        return self._overlay.writable(self._overlay.find(self.url(path)))

    def folder(self, path: str) -> str:
        os.makedirs(self.url(path), exist_ok=True)
        return self.update(path)

    def empty_folder(self, path: str) -> str:
        """For a library that writes a folder's files anew, and would write through their stubs."""
        path = os.path.realpath(self.url(path))
        shutil.rmtree(path, ignore_errors=True)
        return self.folder(path)

    def vocabulary(self, path: str) -> str:
        """A tokenizer's model writes these files into the folder at `path`."""
        for name in os.listdir(path):
            if name.endswith(("vocab.json", "vocab.txt", "merges.txt", "unigram.json")):
                self.update(os.path.join(path, name))
        return self.update(path)

    def database(self, path: str) -> str:
        """SQLite takes URIs too, and keeps its latest changes in files beside the database."""
        if path.startswith("file:"):
            name, _, query = path.removeprefix("file:").removeprefix("//localhost").partition("?")
            if "mode=memory" in query:
                return path
            return f"file:{quote(self.database(unquote(name)), '/:')}?{query}"
        if path in ("", ":memory:"):
            return path
        path = os.path.realpath(path)
        for beside in filter(os.path.exists, (f"{path}-journal", f"{path}-wal", f"{path}-shm")):
            self.update(beside)
        return self.update(path)

    def url(self, path: str) -> str:
        """A local file stands in for one on a server."""
        if "://" not in path or path.startswith("file://"):
            return path.removeprefix("file://")
        os.makedirs(os.path.dirname(self.stand_in(path)), exist_ok=True)
        return self.stand_in(path)

    def stand_in(self, url: str) -> str:
        return f"{self._overlay.root}/remote/{url.partition('://')[2].replace('..', '__')}"


def patch_functions(overlay: Overlay, rows: list[_Row], module: Any) -> None:
    """Redirect the functions that `FUNCTIONS` lists for a module."""
    for row in rows:
        intercept_if_present(module, row[0], partial(_call, _Paths(overlay), row))


def _call(paths: _Paths, row: _Row, original: Function, /, *given: Any, **kwargs: Any) -> Any:
    _, position, keyword, use = row
    args = list(given)
    if use == "by_mode":
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode")
        use = _BY_MODE.get(mode, "update")

    def change(path: Any) -> Any:
        if not path or not isinstance(path, str | bytes | os.PathLike):
            return path
        changed = getattr(paths, use)(os.fsdecode(path))
        return path if changed == os.fsdecode(path) else changed

    if len(args) > position:
        args[position] = change(args[position])
    elif keyword in kwargs:
        kwargs[keyword] = change(kwargs[keyword])
    return original(*args, **kwargs)


def patch_imports(overlay: Overlay, machinery: Any) -> None:
    """Look in a folder's shadow too, but second, so that the real modules keep their paths."""

    @intercept(machinery.PathFinder, "find_spec")
    def find_spec(
        original: Function, cls: type, fullname: str, path: Any = None, target: Any = None
    ) -> Any:
        folders = []
        for folder in sys.path if path is None else path:
            if isinstance(folder, str):
                place = overlay.find(folder or ".")
                folders.append(place.path if place.moved else folder)
                if (shadow := overlay.listing(place.path)) != place.path:
                    folders.append(shadow)
        return original(cls, fullname, folders, target)


def patch_fsspec(overlay: Overlay, spec: Any) -> None:
    """Lightning reaches buckets through fsspec. They are read, and what is written stays here."""

    @intercept(type(spec.AbstractFileSystem), "__call__")
    def make(original: Function, *args: Any, **kwargs: Any) -> Any:
        system = original(*args, **kwargs)
        protocols = {system.protocol} if isinstance(system.protocol, str) else {*system.protocol}
        if not protocols & _NOT_REMOTE and "open" not in vars(system):  # fsspec reuses instances
            _keep_local(_Paths(overlay), system)
        return system


def _keep_local(paths: _Paths, system: Any) -> None:
    def url(path: object) -> str:
        return f"remote://{system._strip_protocol(path)}"

    @intercept(system, "open")
    def open_file(original: Function, path: Any, mode: str = "rb", *args: Any, **kw: Any) -> Any:
        if mode in ("r", "rb", "rt") and not os.path.isfile(paths.stand_in(url(path))):
            return original(path, mode, *args, **kw)
        return open(paths.url(url(path)), mode, encoding=kw.get("encoding"))

    def exists(original: Function, path: Any, **kwargs: Any) -> Any:
        return os.path.isfile(paths.stand_in(url(path))) or original(path, **kwargs)

    def pipe(path: Any, value: Any = None, **_: object) -> None:
        for name, content in (path if isinstance(path, dict) else {path: value}).items():
            with system.open(name, "wb") as file:
                file.write(content)

    intercept(system, "exists")(exists)
    intercept(system, "isfile")(exists)
    system.pipe = system.pipe_file = pipe
    for name in _REMOTE_CHANGES:
        setattr(system, name, lambda *_, **__: None)
