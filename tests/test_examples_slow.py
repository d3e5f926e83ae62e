import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*args, cwd):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_learns_shows_its_levels_and_refuses_one_call(tmp_path):
    output = python(EXAMPLES / "demo" / "train.py", cwd=tmp_path)
    assert float(re.findall(r"accuracy (\d\.\d+)", output)[-1]) > 0.93
    assert re.search(r"lr +on_lr_decay +on_step=False +on_epoch=True", output)
    assert "LoggingForbiddenError: log() is not allowed in `on_train_end`" in output


def test_the_torch_loop_validates_alike_on_one_process_and_on_two(tmp_path):
    def validations(output):
        return re.findall(r"^val .* (loss=.*accuracy=(.*)  images=297)$", output, re.MULTILINE)

    script = EXAMPLES / "torch_digits.py"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    one = validations(python(script, "--epochs=2", "--save=w.pt", cwd=tmp_path))
    two = validations(python(*torchrun, script, "--epochs=1", "--load=w.pt", cwd=tmp_path))
    assert len(two) == 2
    assert two[0] == one[-1]
    assert float(one[-1][1]) > 0.8
