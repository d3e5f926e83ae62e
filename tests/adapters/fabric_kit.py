"""A Fabric loop that is saved and resumed, on any number of ranks."""

from hooklog.adapters.fabric import attach


def resume_from_each_batch(make_fabric, folder):
    """Save at each batch of two epochs. Yield what each resumed run records, and what it should."""

    def run(done):
        fabric = make_fabric()
        book = attach(fabric, sinks=[records.append])
        if done:
            fabric.load(folder / f"{done}.ckpt", {"logbook": book})
        for epoch in range(max(done - 1, 0) // 4, 2):
            with book.epoch("train"):
                for batch in range(max(done, 4 * epoch), 4 * epoch + 4):
                    value = batch + 100 * fabric.global_rank
                    book.log("x", value, on_epoch=True, hook="training_step")
                    book.end_step()
                    if not done:
                        recorded[batch + 1] = len(records)
                        fabric.save(folder / f"{batch + 1}.ckpt", {"logbook": book})

    records, recorded = [], {}
    run(0)
    whole = records
    for count, count_before in recorded.items():
        records = whole[:count_before]
        run(count)
        yield records, whole
