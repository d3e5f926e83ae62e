import pytest

from hooklog import LogbookStateError, Registry
from hooklog.adapters._rank_files import Saved, read_for_rank, remove_old, write
from hooklog.integration import AdapterLogbook


def logbook(step=0):
    book = AdapterLogbook(Registry(), publish=print)
    book.move_to(step=step)
    return book


def test_a_folder_that_is_saved_again_on_fewer_ranks_resumes_from_the_newer_state(tmp_path):
    for rank in (0, 1):
        write(tmp_path / f"hooklog_{rank}_of_2.json", Saved(logbook(step=5).state_dict()))
    assert len(list(tmp_path.iterdir())) == 2
    newer = logbook(step=9).state_dict()
    remove_old(tmp_path / "hooklog_0_of_1.json")
    write(tmp_path / "hooklog_0_of_1.json", Saved(newer))

    saved = read_for_rank(tmp_path / "hooklog_0_of_2.json", logbook())

    assert saved.logbook == logbook().merge_states([newer])


@pytest.mark.parametrize(
    ("text", "advice"), [('{"format": 2}', "Upgrade hooklog"), ("{", "Restore the file")]
)
def test_the_advice_fits_the_fault(tmp_path, text, advice):
    path = tmp_path / "hooklog_0_of_1.json"
    path.write_text(text)
    with pytest.raises(LogbookStateError, match=advice):
        read_for_rank(path, logbook())
