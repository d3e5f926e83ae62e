"""All that the adapter takes from Keras's private names."""

import keras
from keras.callbacks import BackupAndRestore

# The attributes in which Keras's wrappers of losses, metrics and layers keep a function or module.
_WRAPPED_FUNCTIONS = ("fn", "_fn", "function", "activation", "module")


def batches_trained(model: keras.Model) -> int:
    """Return how many batches the model's optimizer has seen."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # The public `iterations` counts an accumulation of gradients as one.
    count = getattr(optimizer, "_iterations", None)
    return 0 if count is None else int(keras.ops.convert_to_numpy(count))


def has_just_saved(backup: BackupAndRestore, hook: str) -> bool:
    """Return whether `backup` wrote its files when it was last called in `hook`."""
    if backup.save_freq == "epoch":
        return hook == "on_epoch_end"
    return hook == "on_train_batch_end" and not backup._batches_seen_since_last_saving


def is_stock(code: object) -> bool:
    """Return whether a function or a class, or the class of an object, is Keras's own."""
    return str(getattr(code, "__module__", "")).startswith("keras.")


def has_stock_parts(model: keras.Model) -> bool:
    """Return whether a built model's layers, losses, metrics and optimizer are all Keras's own."""
    compiled = [getattr(metric, "metrics", None) for metric in model.metrics]
    parts = keras.tree.flatten([model.loss, model.optimizer, model.metrics, compiled])
    parts += model._flatten_layers()
    wrapped = [getattr(part, name, None) for part in parts for name in _WRAPPED_FUNCTIONS]
    return all(is_stock(part) for part in parts + wrapped if not isinstance(part, str | None))
