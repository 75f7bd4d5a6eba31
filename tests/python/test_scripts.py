"""A script that was written for one process stays right on several."""

import os
import sys

import pytest
import torch
from jobs import LOCKSTEP_RUN, run
from scripts import SCRIPTS, WITH_PACKAGE, launch, ported, python, write_script

pytestmark = pytest.mark.cpu_build


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    weights = tmp_path_factory.mktemp("alone") / "weights.pt"
    return python(SCRIPTS / "bound_forward.py", weights).out, torch.load(weights)


@pytest.mark.parametrize(
    "launcher",
    [
        [sys.executable],
        [LOCKSTEP_RUN, "-n", 3],
        [sys.executable, "-m", "lockstep.run", "-n", 2],
        [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        + ["--nproc-per-node=2"],
        ["mpirun", "-np", 2, sys.executable],
    ],
    ids=["python", "lockstep-run", "module", "torchrun", "mpirun"],
)
def test_the_one_edit_gives_the_same_output_and_weights(launcher, one_process, tmp_path):
    script = ported(SCRIPTS / "bound_forward.py", tmp_path)
    assert run(*launcher, script, tmp_path / "weights.pt", env=WITH_PACKAGE).out == one_process[0]
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), one_process[1])


def test_output_appears_once_and_errors_from_every_rank(tmp_path):
    body = """
        import logging, subprocess
        from torch.utils.tensorboard import SummaryWriter
        from tqdm import tqdm
        file = logging.FileHandler("log", "w", delay=True)
        logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler(), file])
        print("printed", sys.argv[1:], __name__, flush=True)
        subprocess.run(["echo", "echoed"])
        logging.info("logged")
        lockstep.group.barrier()
        logging.error("wrong on %d", rank)
        assert list(tqdm(range(3), desc="bar", leave=False, mininterval=9)) == [0, 1, 2]
        with SummaryWriter("board") as writer:
            writer.add_scalar("loss", 1.0)
    """
    result = launch(2, write_script(tmp_path, body), "-n", "a b", cwd=tmp_path)
    assert result.out == "printed ['-n', 'a b'] __main__\nechoed\n"
    for text in "logged", "bar:", "wrong on 0", "wrong on 1":
        assert result.err.count(text) == 1, result.err
    assert (tmp_path / "log").read_text().startswith("INFO:root:logged\n")
    assert len(list((tmp_path / "board").iterdir())) == 1


def test_all_ranks_may_save_one_file_and_make_one_folder(tmp_path):
    body = """
        import pytest, tempfile
        with pytest.raises(FileExistsError):
            os.mkdir("old")
        for step in range(30):
            lockstep.group.barrier()
            os.makedirs(f"run/{step}")
            torch.save(torch.full((200_000 + rank,), step), "link.pt")
            assert torch.load("link.pt").eq(step).all()
        with pytest.raises(FileExistsError):
            os.makedirs("run/0")
        with pytest.raises(Exception, match="pickle"):
            torch.save(lambda: 0, "link.pt")
        with tempfile.NamedTemporaryFile() as file:
            torch.save(rank, file.name)
            assert torch.load(file.file) == rank
        if rank == 1:
            torch.save(torch.ones(1), "run/one.pt")
    """
    (tmp_path / "old").mkdir()
    (tmp_path / "link.pt").symlink_to("old/weights.pt")
    launch(3, write_script(tmp_path, body), cwd=tmp_path)
    assert os.listdir(tmp_path / "old") == ["weights.pt"]
    assert torch.load(tmp_path / "old/weights.pt").eq(29).all()
    assert torch.load(tmp_path / "run/one.pt") == 1


def test_the_ranks_draw_and_order_alike_from_the_first_line_on(tmp_path):
    (tmp_path / "settings.py").write_text(
        "import random, numpy, torch\n"
        "DRAWN = random.random(), numpy.random.rand(), torch.rand(()).item(), *set('abcdefgh')"
    )
    script = write_script(tmp_path, "print(len(set(lockstep.group.all_gather_object(DRAWN))))")
    script.write_text("from settings import DRAWN\n" + script.read_text())
    assert launch(2, script).out == "1\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_workers_are_no_ranks(method, tmp_path):
    body = f"""
        class Noise:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return torch.rand(1) + random.random() + lockstep.group.size

        if __name__ == "__main__":
            model = lockstep.DataParallel(nn.Linear(1, 1))
            loader = torch.utils.data.DataLoader(
                Noise(), 4, shuffle=True, num_workers=1, multiprocessing_context="{method}"
            )
            for x in loader:
                model(x).mean().backward()
                print(bool(x.min() >= 2))
    """
    assert launch(2, write_script(tmp_path, body)).out == "True\nTrue\n"


def test_ranks_that_torch_has_spawned_exchange_their_gradients(tmp_path):
    script = tmp_path / "spawned.py"
    script.write_text(f"""
import torch, lockstep

def main(rank):
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    model = lockstep.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.full((1, 1), 2.0 + rank)).backward()
    assert model.module.weight.grad == 2.5

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    python(script, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_another_torch_is_refused_by_name():
    result = python("-c", "import torch; torch.__version__ = '2.3.1'; import lockstep", status=1)
    assert f"built for torch {torch.__version__}, but this is torch 2.3.1" in result.err


def test_a_script_that_is_not_there(tmp_path):
    assert 'there is no script "absent.py"' in launch(2, "absent.py", status=2).err
