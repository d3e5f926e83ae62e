"""What Keras does not tell a callback, taken from its private names."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import keras
from keras.callbacks import Callback, CallbackList, History, ProgbarLogger, TensorBoard
from keras.src.utils import file_utils

from hooklog.adapters._event import replaced

# The attributes in which Keras's wrappers of losses, metrics and layers keep a function or module.
_WRAPPED_FUNCTIONS = ("fn", "_fn", "function", "activation", "module")


def flatten(callbacks: Any) -> list[Callback]:
    """Make one list of whatever Keras accepts as `callbacks`."""
    if isinstance(callbacks, CallbackList):
        callbacks = callbacks.callbacks
    if isinstance(callbacks, Callback) or not hasattr(callbacks, "__iter__"):
        return [] if callbacks is None else [callbacks]
    return [callback for item in callbacks for callback in flatten(item)]


def calling_list() -> Any:
    """Return the CallbackList that is calling `set_model`, if one is."""
    owners = (frame.f_locals.get("self") for frame in _keras_frames("set_model"))
    return next((owner for owner in owners if isinstance(owner, CallbackList)), None)


def will_validate() -> bool:
    """Return whether the calling `fit` validates in any epoch, or True if that is unknown."""
    for frame in _keras_frames("fit"):
        given = frame.f_locals
        if given.keys() >= {"validation_data", "validation_freq", "epochs"}:
            every = given["validation_freq"]
            first = min(every, default=sys.maxsize) if isinstance(every, list) else every
            too_seldom = isinstance(first, int) and first > given["epochs"]
            return given["validation_data"] is not None and not too_seldom
    return True


def _keras_frames(function: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == function and module.startswith("keras."):
            yield frame
        frame = frame.f_back


def without_defaults(
    outer: CallbackList, everyone: list[Callback], inner: list[Callback], model: Any
) -> list[Callback]:
    """Leave out the History and the progress bar that Keras added, not knowing of `inner`."""
    for kind, slot in ((History, "_history"), (ProgbarLogger, "_progbar")):
        added = getattr(outer, slot)
        given = [callback for callback in inner if isinstance(callback, kind)]
        if given and added is not None and added not in given:
            everyone = [callback for callback in everyone if callback is not added]
            setattr(outer, slot, given[-1])
            if kind is History:
                model.history = given[-1]
    return everyone


def take_over(outer: CallbackList, dispatcher: Callback) -> None:
    """Make `dispatcher` the only callback of `outer`."""
    outer.callbacks = [dispatcher]
    # On a pool thread, a batch would end while the next one runs.
    outer._async_train = outer._async_test = outer._async_predict = False


def enclose_next_call(
    model: Any, function: str, scope: Callable[[], AbstractContextManager[None]]
) -> Callable[[], None]:
    """Run the next call of `function`, such as the model's `train_function`, in `scope`.

    Keras tells no callback of an exception, so a hook left open from one event to the next would
    stay open. The model is as it was before its step runs, and so whenever it is saved.

    Returns:
        A function that undoes this, if the call has not come.
    """
    attributes = vars(model)
    original = attributes.get(function)

    def undo() -> None:
        if attributes.get(function) is enclosed:
            attributes[function] = original

    def enclosed(*args: Any, **kwargs: Any) -> Any:
        undo()
        with scope():
            return original(*args, **kwargs)

    if original is not None:
        attributes[function] = enclosed
    return undo


def is_traced(model: Any) -> bool:
    """Return whether the model's steps run once, to build a graph, and not for each batch."""
    backend = keras.backend.backend()
    return not model.run_eagerly and (
        backend == "tensorflow" or (backend == "jax" and bool(model.jit_compile))
    )


def batches_trained(model: Any) -> int:
    """Return how many batches the model's optimizer has seen."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # The public `iterations` counts an accumulation of gradients as one.
    count = getattr(optimizer, "_iterations", None)
    return 0 if count is None else int(keras.ops.convert_to_numpy(count))


def ends_data(error: BaseException) -> bool:
    """Return whether Keras takes `error` for the end of the data, and goes on."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return isinstance(error, StopIteration | getattr(errors, "OutOfRangeError", StopIteration))


def is_stock(code: Any) -> bool:
    """Return whether a function, or the class of an object, is Keras's own."""
    return str(getattr(code, "__module__", "")).startswith("keras.")


def has_stock_parts(model: Any) -> bool:
    """Return whether the layers, losses, metrics and optimizer of a model are all Keras's own."""
    metrics = getattr(model, "_compile_metrics", None)
    given = [getattr(metrics, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    parts = keras.tree.flatten([model.loss, model.optimizer, given, model.metrics])
    parts += model._flatten_layers()
    wrapped = [getattr(part, name, None) for part in parts for name in _WRAPPED_FUNCTIONS]
    return all(is_stock(it) for it in parts + wrapped if not isinstance(it, str | None))


def scalars_only(board: TensorBoard) -> TensorBoard:
    """Return a copy of `board` that writes the `logs` that it is given, and does nothing else."""
    board = copy.copy(board)
    board.histogram_freq = board.embeddings_freq = 0
    board.write_steps_per_second = board._should_trace = False
    board._collect_learning_rate = lambda logs: logs
    board._pop_writer = lambda: None
    return board


def call_with_decision_postponed(
    checkpoint: Callback, call: Callable[[], None], *, saves: bool
) -> Callable[[dict[str, Any]], None]:
    """Call a best-only ModelCheckpoint that lacks its key. `saves` says whether it saves anyway.

    Returns:
        A function that has it decide on the final `logs`, and undoes a save that it refuses.
    """
    asked = []

    def postpone(epoch: int, batch: int | None, logs: object, path: str) -> bool:
        previous = None
        # With no best value yet, any value will be an improvement.
        if saves and checkpoint.best is not None and file_utils.exists(path):
            with file_utils.File(path, "rb") as file:
                previous = file.read()
        asked.append((epoch, batch, path, previous))
        return saves

    def decide(logs: dict[str, Any]) -> None:
        for epoch, batch, path, previous in asked:
            if checkpoint._should_save_model(epoch, batch, logs, path) or not saves:
                continue
            if previous is None:
                file_utils.remove(path)
            else:
                with file_utils.File(path, "wb") as file:
                    file.write(previous)

    with replaced(checkpoint, _should_save_model=postpone):
        call()
    return decide


def has_just_saved(backup: Callback, hook: str) -> bool:
    """Return whether a BackupAndRestore wrote its files when it was last called in `hook`."""
    if backup.save_freq == "epoch":
        return hook == "on_epoch_end"
    return hook == "on_train_batch_end" and not backup._batches_seen_since_last_saving
