"""Changing a framework's functions as the user's script imports them."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import reduce, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from itertools import islice
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


class AfterImport:
    """A finder for `sys.meta_path` that gives modules to their patches, once imported."""

    def __init__(self) -> None:
        self.patches: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Patch the module of this name now, or when it is imported."""
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self.patches.setdefault(name, []).append(patch)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """The spec that the other finders give, with a loader that patches the module."""
        if name not in self.patches:
            return None
        patches = self.patches.pop(name)  # so that the other finders answer the next line
        spec = find_spec(name)
        self.patches[name] = patches
        if spec is not None and spec.loader is not None:

            @intercept(spec.loader, "exec_module")
            def execute(original: Function, module: ModuleType) -> None:
                original(module)
                # A loader may serve many modules, and a module may import itself anew.
                if module.__name__ == name:
                    for patch in self.patches.pop(name, ()):
                        patch(sys.modules.get(name, module))

        return spec


class FirstBatches:
    """Stands for a loader, and gives only its first batches."""

    def __init__(self, loader: Any, batches: int) -> None:
        self._loader = loader
        self._batches = batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return min(len(self._loader), self._batches)

    def __iter__(self) -> Iterator[Any]:
        state = getattr(self._loader, "gradient_state", None)  # if Accelerate has prepared it
        for count, batch in enumerate(islice(self._loader, self._batches), 1):
            if state and count == self._batches and not state.end_of_dataloader:
                # Accumulation and metrics wait for the last batch, and this one has no padding.
                self._loader.end_of_dataloader = True
                self._loader.remainder = -1
            yield batch
        if state and state.active_dataloader is self._loader:
            self._loader.end()


def intercept(owner: object, name: str) -> Callable[[Function], None]:
    """Decorate a function that replaces `owner.name`, and gets the original as first argument."""

    def install(around: Function) -> None:
        raw = inspect.getattr_static(owner, name)
        is_marked = isinstance(owner, type) and isinstance(raw, classmethod | staticmethod)
        original = raw.__func__ if is_marked else getattr(owner, name)

        @wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, type(raw)(wrapper) if is_marked else wrapper)

    return install


def intercept_if_present(module: object, dotted: str, around: Function) -> None:
    """Like `intercept`, for a name such as "Class.method" that some versions of `module` lack."""
    *parents, name = dotted.split(".")
    owner = reduce(lambda parent, part: getattr(parent, part, None), parents, module)
    if owner is not None and hasattr(owner, name):
        intercept(owner, name)(around)


def rewrite(owner: object, name: str, /, **changes: Callable[[Any], Any]) -> None:
    """Pass some arguments of `owner.name`, or their defaults, through a function each."""

    @intercept(owner, name)
    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        for parameter, change in changes.items():
            default = bound.signature.parameters[parameter].default
            bound.arguments[parameter] = change(bound.arguments.get(parameter, default))
        return original(*bound.args, **bound.kwargs)
