from types import SimpleNamespace

import pytest

from hooklog import LogbookStateError, Registry
from hooklog.adapters._rank_files import read_for_rank, write_for_rank
from hooklog.integration import AdapterLogbook


def logbook(step=0):
    book = AdapterLogbook(Registry(), publish=print)
    book.move_to(step=step)
    return book


def rank(index, of):
    return SimpleNamespace(process_index=index, num_processes=of)


def test_a_folder_that_is_saved_again_on_fewer_ranks_resumes_from_the_newer_state(tmp_path):
    for index in (0, 1):
        write_for_rank(tmp_path, rank(index, of=2), logbook(step=5).state_dict())
    assert len(list(tmp_path.iterdir())) == 2
    newer = logbook(step=9).state_dict()
    write_for_rank(tmp_path, rank(0, of=1), newer)

    saved = read_for_rank(tmp_path, rank(0, of=2), logbook())

    assert saved.logbook == logbook().merge_states([newer])


def test_files_are_not_merged_into_a_state_that_looks_whole_if_one_is_missing(tmp_path):
    states = {index: logbook(step=index).state_dict() for index in (1, 2)}
    for index, state in states.items():
        write_for_rank(tmp_path, rank(index, of=3), state)

    assert read_for_rank(tmp_path, rank(0, of=3), logbook()).logbook == states[1]


@pytest.mark.parametrize(
    ("text", "advice"), [('{"format": 2}', "Upgrade hooklog"), ("{", "Restore it")]
)
def test_the_advice_fits_the_fault(tmp_path, text, advice):
    path = tmp_path / "hooklog_0_of_1.json"
    path.write_text(text)
    with pytest.raises(LogbookStateError, match=advice):
        read_for_rank(tmp_path, rank(0, of=1), logbook())
