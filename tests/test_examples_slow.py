import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*args, cwd):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_learns_reports_true_means_and_refuses_one_call(capsys):
    model, validation = runpy.run_path(str(EXAMPLES / "demo" / "train.py"))["main"]()
    output = capsys.readouterr().out
    right = [
        guess == label
        for images, labels in validation
        for guess, label in zip((images @ model.weights).argmax(axis=1), labels, strict=True)
    ]
    accuracy = sum(right) / len(right)
    assert accuracy > 0.93
    assert re.search(rf"^val +epoch 5 +\(step 131\) +accuracy={accuracy:.4g}$", output, re.M)
    assert re.search(r"^train step +44 +loss_step=\S+ +grad_norm=\S+$", output, re.M)
    assert re.search(r"^train epoch 2 +\(step 65\) .*lr=1.6\b", output, re.M)
    assert "LoggingForbiddenError: log() is not allowed in `after_run`" in output


def test_the_torch_loop_validates_alike_on_one_process_and_on_two(tmp_path):
    def validations(output):
        return re.findall(
            r"^val .* (loss=.*accuracy=(.*)  images=297)  time/", output, re.MULTILINE
        )

    script = EXAMPLES / "torch_digits.py"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    one = validations(python(script, "--epochs=2", "--save=w.pt", cwd=tmp_path))
    two = validations(python(*torchrun, script, "--epochs=1", "--load=w.pt", cwd=tmp_path))
    assert len(two) == 2
    assert two[0] == one[-1]
    assert float(one[-1][1]) > 0.8
