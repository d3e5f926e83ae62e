"""Keras takes its back end at import, so JAX gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_the_keras_tests_and_the_conformance_suite_pass_on_jax():
    files = [HERE / f"test_{name}.py" for name in ("conformance", "keras")]
    files.append(f"{HERE}/test_keras_resume.py::test_any_backup_resumes_to_the_same_records[3-8-6]")
    script = (
        "import sys, keras, pytest; assert keras.backend.backend() == 'jax';"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            script,
            "-q",
            "-p",
            "no:cacheprovider",
            "-k",
            "keras and not two_ranks",
            *files,
        ],
        cwd=HERE.parents[1],
        env={**os.environ, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
