from tests.logbook.programs import expected, make_program, run


def test_random_nestings_and_resumes_match_exact_arithmetic_to_the_last_bit():
    for seed in range(100):
        program = make_program(seed, ranks=1)
        assert run(program) == expected(program), seed
