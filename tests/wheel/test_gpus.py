"""Python scripts on simulated GPUs, with the PyTorch that pip installs."""

import json
import math
import struct
import sys

import pytest
import torch
from jobs import SIMULATE, run, simulate
from scripts import ON_RANKS, SCRIPTS, WITH_PACKAGE, ported, python, write_script

ALONE_WITH_TWO_GPUS = SIMULATE, "--no-launch", "--gpus", 2, sys.executable


def test_the_original_complaint_and_its_cure(tmp_path):
    script, weights = SCRIPTS / "bound_forward.py", tmp_path / "weights.pt"
    complaint = run(*ALONE_WITH_TWO_GPUS, script, weights, "cuda:0", status=1).err
    assert "Expected all tensors to be on the same device" in complaint
    assert "replica 1 on device 1" in complaint and "simulated GPU" not in complaint

    alone = python(script, tmp_path / "alone.pt", env={"CUDA_VISIBLE_DEVICES": ""})
    result, ranks = simulate(
        tmp_path, ported(script, tmp_path), weights, "cuda:0", env=WITH_PACKAGE
    )
    assert [rank["gpus_used"] for rank in ranks] == [[0], [1]]
    assert result.out == alone.out
    torch.testing.assert_close(torch.load(weights, "cpu"), torch.load(tmp_path / "alone.pt"))


def test_pytorchs_data_parallel_trains_a_model_that_it_can_replicate(tmp_path):
    script = tmp_path / "plain.py"
    text = (SCRIPTS / "bound_forward.py").read_text()
    script.write_text(text.replace("self.forward = self.forward_v2", "").replace("_v2", ""))
    run(*ALONE_WITH_TWO_GPUS, script, tmp_path / "two.pt", "cuda:0")
    python(script, tmp_path / "one.pt", env={"CUDA_VISIBLE_DEVICES": ""})
    torch.testing.assert_close(*(torch.load(tmp_path / f"{n}.pt", "cpu") for n in ("one", "two")))


def test_a_script_that_chooses_its_gpu_gets_its_own(tmp_path):
    body = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        assert torch.cuda.device_count() == 3
        local = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local)
        model = lockstep.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[local])
        model(torch.full((1, 1), float(rank))).backward()
        assert model.module.weight.grad == 1
    """
    result, ranks = simulate(tmp_path, write_script(tmp_path, body), gpus=3, env=WITH_PACKAGE)
    assert [rank["gpus_used"] for rank in ranks] == [[0], [1], [2]]
    assert result.err.count("Set it before lockstep-run") == 1


@pytest.mark.parametrize(
    ("gpus", "files"), [(2, ["models", "idioms", "shares", "sharding"]), (1, ["scan"])]
)
def test_the_cases(gpus, files, tmp_path):
    files = [ON_RANKS / f"{name}.py" for name in files]
    result, ranks = simulate(tmp_path, ON_RANKS / "main.py", *files, gpus=gpus, env=WITH_PACKAGE)
    assert " passed" in result.out
    assert gpus > 1 or any("scan" in kernel["name"] for kernel in ranks[0]["kernels"])


def write_hollow_weights(model, path):
    """A safetensors file of zeros that takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        offsets = [end, end := end + 2 * math.prod(tensor.shape)]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return end


def test_a_7b_model_with_lora_takes_a_step_from_the_meta_device(tmp_path):
    import transformers

    config = transformers.Qwen2Config(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        dtype="bfloat16",
    )
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model_bytes = write_hollow_weights(model, tmp_path / "model.safetensors")
    body = """
        import peft, resource, transformers
        config = transformers.AutoConfig.from_pretrained(".")
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        model = lockstep.DistributedDataParallel(model, sharding="full", weights=".")
        optimizer = lockstep.AdamW([each for each in model.parameters() if each.requires_grad])
        tokens = torch.zeros(1, 1024, dtype=torch.long, device="cuda")
        model.backward_mean(model(input_ids=tokens, labels=tokens).loss, 1023)
        optimizer.step()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(max(lockstep.group.all_gather_object(peak)))
    """
    options = "--shapes-only", "--memory-mib", 16000, write_script(tmp_path, body)
    result, ranks = simulate(tmp_path, *options, cwd=tmp_path, env=WITH_PACKAGE)
    print("host", int(result.out) >> 20, "GPU", [rank["peak_bytes"] >> 20 for rank in ranks])
    assert model_bytes > 15e9 and int(result.out) < model_bytes / 4
    assert all(model_bytes / 2 < rank["peak_bytes"] < model_bytes for rank in ranks)
