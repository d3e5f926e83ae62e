from hooklog import Logbook
from tests.logbook.programs import expected, make_program, run


def test_random_nestings_and_resumes_match_exact_arithmetic_to_the_last_bit():
    for seed in range(100):
        program = make_program(seed, ranks=1)
        assert run(program) == expected(program), seed


def test_large_integers_stay_exact_when_an_epochs_values_are_folded():
    with Logbook() as book:
        for sign in book.steps([1, -1] * 300, "val", timing=False):
            book.log("n", sign * 2**60 + 1, reduce="sum")
    assert book.results("val") == {"n": 600}
