"""`train.cuda_graphs` changes a job's launches, and nothing that it computes."""

import pytest
from jobs import SOURCE, metrics, simulate
from test_trainer import TRAINER

VMAMBA = ["model.width=8", "model.drop_path=0.3", "train.batch_size=6", "train.precision=bf16"]
VM_UNET = [SOURCE / "configs/shapes.yaml", "train.batch_size=2"]
GRAPHS = "train.cuda_graphs=true"


def train(folder, job, steps, *settings):
    """Returns the losses, and rank 0's launches."""
    settings = [f"train.max_steps={steps}", "train.log_every=1", "data.val=null", *settings]
    settings += ["schedule:={name: constant}", f"output={folder}"]
    _, ranks = simulate(folder.parent, TRAINER, *job, *settings)
    return [line["loss"] for line in metrics(folder, "train")], ranks[0]["launches"]


@pytest.mark.parametrize("job", [VMAMBA, VM_UNET])
def test_a_run_with_graphs_resumes_to_the_same_bits(tmp_path, job):
    expected, launches = train(tmp_path / "plain", job, 9)
    train(tmp_path / "graphs", job, 4, GRAPHS)
    found, _ = train(tmp_path / "graphs", job, 9, GRAPHS)
    assert found == expected
    weights = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("plain", "graphs")]
    assert weights[0] == weights[1]
    # Two steps warm up and one is captured, so six of the nine launch next to nothing.
    assert train(tmp_path / "whole", job, 9, GRAPHS)[1] < 0.7 * launches


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (["train.sharding=full"], "train.sharding=full"),
        (["train.activation_checkpointing=true"], "train.activation_checkpointing"),
        (["model:={name: resnet18, sync_batch_norm: true}"], "model.sync_batch_norm"),
        ([VM_UNET[0], "model:={name: upernet}"], "an auxiliary head"),
    ],
)
def test_what_graphs_cannot_replay_is_refused_at_the_start(tmp_path, job, said):
    result, _ = simulate(tmp_path, TRAINER, *job, GRAPHS, f"output={tmp_path}/run", status=2)
    assert "train.cuda_graphs" in result.err
    assert said in result.err
