"""Jobs under a real Slurm."""

import os
import re
import shutil

import pytest
from jobs import BUILD, SOURCE, finish, metrics, start, trainer
from peers import assert_close, mlp_job, weights

pytestmark = pytest.mark.cpu_build


def under_slurm(folder, script):
    if os.geteuid() != 0 or not shutil.which("sbatch"):
        pytest.skip("it needs root and Slurm")
    setup = f"source {SOURCE}/tests/support/slurm.sh; PATH={BUILD}/bin:$PATH\n"
    namespaces = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
    return finish(start(*namespaces, "bash", "-ec", setup + script, cwd=folder), timeout=150).out


def test_a_shell_from_srun_is_no_rank_but_can_start_some(tmp_path):
    # Only the shell that has the terminal gets to a prompt.
    typed = "trainer doctor; srun --overlap -n 2 trainer doctor </dev/null; exit"
    script = f"""
        PROMPT_COMMAND='{typed}' script -qec 'srun -n 2 --pty bash --norc' /dev/null
        script -qec 'srun -n 2 --pty trainer doctor' /dev/null
        exit  # Or the last command would replace this shell, and wait for Slurm's daemons."""
    out = under_slurm(tmp_path, script)
    assert re.findall(r"all-reduce over (\d) ranks", out) == ["1", "2", "2"], out


def test_the_sbatch_example_is_signalled_requeued_and_finished(tmp_path):
    config, _, _ = mlp_job(tmp_path, data={"val": None}, train={"max_steps": 6000, "log_every": 50})
    trainer(config, f"output={tmp_path}/whole", ranks=2)
    text = (SOURCE / "examples/train.sbatch").read_text()
    for option, value in [("nodes", 1), ("ntasks-per-node", 2), ("cpus-per-task", 1)]:
        text = re.sub(rf"(#SBATCH --{option}=).*", rf"\g<1>{value}", text)
    (tmp_path / "train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", text))
    script = f"""
        job=$(sbatch --parsable train.sbatch {config})
        until [ -s job/metrics.jsonl ]; do sleep 0.02; done
        scancel --signal=USR1 $job
        until scontrol show job $job | grep -E 'JobState=(COMPLETED|FAILED)'; do sleep 0.2; done
        scontrol show job $job
        cat slurm-$job.out"""
    out = under_slurm(tmp_path, script)
    assert all(
        words in out
        for words in ["JobState=COMPLETED", "Restarts=1", "and saved", "Resuming", "Done"]
    ), out
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)
    assert len(metrics(tmp_path / "job", "train")) == 120
