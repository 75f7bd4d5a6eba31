"""One job under each way of starting it, on one host and on two."""

import glob
import ipaddress
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from jobs import (
    BUILD,
    LOCKSTEP_RUN,
    SOURCE,
    TRAINER,
    finish,
    free_port,
    has_logged,
    in_namespaces,
    run,
    start,
    trainer,
    wait_until,
    write_config,
)
from peers import assert_close, mlp_job, train, weights
from photos import photo_folder
from soak import descendants


@pytest.fixture
def job(tmp_path):
    """A config, and a check that its output is what one process of PyTorch computes."""
    config, model, data = mlp_job(tmp_path)
    train(model, data, torch.optim.SGD(model.parameters(), 0.1))
    return config, lambda folder=tmp_path / "job": assert_close(weights(folder), model.state_dict())


@pytest.mark.cpu_build
def test_sixteen_ranks_despite_stale_variables(job):
    config, check = job
    stale = {"RANK": 0, "WORLD_SIZE": 3, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    assert "\n15 " in trainer(config, ranks=16, env=stale).err
    check()


def affinities_of_threads(process):
    """The cores that each thread of a job's only rank may use."""
    *_, rank = process, *descendants(process)
    masks = []
    for thread in Path(f"/proc/{rank}/task").iterdir():
        with suppress(ProcessLookupError):  # It has just written a checkpoint, and ended.
            masks.append(os.sched_getaffinity(int(thread.name)))
    return masks


@pytest.mark.parametrize("chosen", ["nothing", "by mpirun's flag", "by the scheduler"])
def test_a_binding_that_nobody_chose_is_widened(job, tmp_path, monkeypatch, chosen):
    granted = os.sched_getaffinity(0)
    cores = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus").read_text() for cpu in granted
    }
    if len(cores) == 1:
        pytest.skip("this needs two cores")
    # With the policy that ./run sets, Open MPI binds nothing.
    monkeypatch.delenv("PRTE_MCA_rmaps_default_mapping_policy", raising=False)
    before = ["taskset", "-c", min(granted)] if chosen == "by the scheduler" else []
    flags = ["--bind-to", "core"] if chosen == "by mpirun's flag" else []
    process = start(*before, "mpirun", "-np", 1, *flags, TRAINER, job[0], "train.epochs=1e6")
    try:
        wait_until(has_logged(tmp_path / "job"))
        masks = affinities_of_threads(process.pid)
    finally:
        process.send_signal(signal.SIGUSR1)
    threads = int(finish(process, status=75).err.split("\n0 ")[1].split()[2])
    assert (threads > 1, granted in masks) == (chosen == "nothing",) * 2
    assert chosen != "nothing" or all(mask == granted for mask in masks)


def test_the_loader_goes_by_the_cores_and_not_by_omp_num_threads(tmp_path):
    photos = photo_folder(tmp_path / "photos", {"cat": "chelsea", "cup": "coffee"}, 2)
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "mlp", "hidden": [4]},
        data={"format": "image_folder", "train": photos, "image_size": 8},
        train={"epochs": 1e6},
    )

    def threads(name, *settings):
        process = start(
            TRAINER, config, f"output={tmp_path / name}", *settings, env={"OMP_NUM_THREADS": 1}
        )
        wait_until(has_logged(tmp_path / name))
        count = len(affinities_of_threads(process.pid))
        process.kill()
        return count

    cores = int(trainer("check", config).err.split("\n0 ")[1].split()[2])
    assert threads("default") == threads("chosen", f"data.workers={cores}")


@pytest.mark.cpu_build
def test_a_cpu_build_beside_a_gpu_says_so(job, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    warning = "has a GPU, but the job runs on the CPU. This lockstep was built without CUDA"
    assert trainer(job[0], ranks=2, env=env).err.count(warning) == 1
    assert warning not in trainer(job[0], "distributed.backend=shm", env=env).err
    assert warning not in trainer(job[0], env=env | {"CUDA_VISIBLE_DEVICES": ""}).err


def test_torchrun(job):
    config, check = job
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    run(*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", TRAINER, config)
    check()


def test_srun_through_its_variables(job):
    config, check = job
    step = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_TASKS_PER_NODE": 2,
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_JOB_ID": free_port(),
    }
    tasks = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]
    results = [finish(task) for task in [start(TRAINER, config, env=step | own) for own in tasks]]
    assert "\n1 " in results[0].err
    check()


def test_the_mpirun_of_another_mpi_is_refused(job):
    mpich = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 2}
    open_mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in [("RANK", 0), ("SIZE", 2)]}
    other = mpich if "Open MPI" in trainer("--version").out else open_mpi
    assert "started 2 ranks, but MPI sees 1" in trainer(job[0], env=other, status=2).err


@pytest.mark.cpu_build
def test_a_host_without_a_network_hears_no_complaint():
    script = f"ip link set lo up; {LOCKSTEP_RUN} -n 2 {TRAINER} doctor distributed.backend=shm"
    lines = in_namespaces(script, "--net").err.splitlines()
    assert [line.split()[0] for line in lines] == ["rank", "0", "1"]


def test_two_jobs_at_once(job, tmp_path):
    config, check = job
    folders = [tmp_path / "one", tmp_path / "two"]
    for each in [start(LOCKSTEP_RUN, "-n", 2, TRAINER, config, f"output={f}") for f in folders]:
        finish(each)
    for folder in folders:
        check(folder)


def listening(tables):
    """The address of each listening socket, by its inode, from /proc/net's tables."""
    rows = [line.split() for line in tables.splitlines()]
    return {
        row[9]: str(ipaddress.ip_address(bytes.fromhex(row[1].split(":")[0])[::-1]))
        for row in rows
        if row[3] in ("0A", "07")
    }


def test_on_one_host_the_job_listens_on_loopback_only(job, tmp_path):
    process = start(LOCKSTEP_RUN, "-n", 2, TRAINER, job[0], "train.epochs=1e6")
    try:
        wait_until(has_logged(tmp_path / "job"))
        family = [process.pid, *descendants(process.pid)]
        links = {os.path.realpath(fd) for pid in family for fd in glob.glob(f"/proc/{pid}/fd/*")}
        tables = "".join(table.read_text() for table in Path("/proc/net").glob("[tu][cd]p*"))
    finally:
        process.kill()
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(links)))
    assert {ip for inode, ip in listening(tables).items() if inode in inodes} == {"127.0.0.1"}


@pytest.mark.cpu_build
def test_what_needs_mpi_is_sent_to_mpirun(job):
    launch = [LOCKSTEP_RUN, "-n", 2]
    said = run(*launch, TRAINER, job[0], "distributed.backend=mpi", status=2).err
    assert said.count("the mpi backend needs a start under mpirun") == 1
    assert "Start it with mpirun" in run(*launch, BUILD / "tests/own_mpi", status=2).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_lockstep_run_lets_the_ranks_save(job, tmp_path, number):
    process = start(LOCKSTEP_RUN, "-n", 2, "--restarts", 3, TRAINER, job[0], "train.epochs=1e6")
    wait_until(has_logged(tmp_path / "job"))
    process.send_signal(number)
    assert "and saved" in finish(process, status=75).out


@pytest.mark.parametrize(("status", "requeued"), [(75, True), (0, False), (1, False)])
def test_the_sbatch_example_requeues_a_stopped_job(tmp_path, status, requeued):
    for name, body in [("srun", f"exit {status}"), ("scontrol", 'echo "$@"')]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": tmp_path, "SLURM_JOB_ID": 7}
    result = run(shutil.which("bash"), SOURCE / "examples/train.sbatch", env=env, status=status)
    assert (result.out == "requeue 7\n") == requeued


def test_the_doctor():
    result = trainer("doctor", ranks=2)
    for words in ["LibTorch", "the sums are right", "GB/s", "shared memory", "advice"]:
        assert result.out.count(words) == 1


@pytest.mark.cpu_build
@pytest.mark.parametrize(
    ("size", "launcher", "status", "said"),
    [
        ("1m", "mpirun -np 2 --mca btl self,tcp --mca btl_tcp_if_include lo", 0, "ranks use mpi"),
        ("1m", "", 2, "Enlarge /dev/shm"),
    ],
)
def test_too_little_shared_memory(job, size, launcher, status, said):
    config, check = job
    command = f"{TRAINER} {config}"
    by_hand = f"export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    launch = (
        f"{launcher} {command}" if launcher else f"{by_hand}; RANK=1 {command} & RANK=0 {command}"
    )
    script = f"mount -t tmpfs -o size={size} none /dev/shm; {launch}"
    assert in_namespaces(script, "--mount", status=status).err.count(said) == 1
    if status == 0:
        check()


def two_hosts(script, **options):
    if not shutil.which("ip"):
        pytest.skip("this needs iproute2")
    command = f"{SOURCE}/tools/two-hosts bash -ec {shlex.quote(script)}"
    return in_namespaces(command, "--net", "--pid", "--kill-child", "--mount-proc", **options)


@pytest.mark.cpu_build
def test_two_hosts_of_two_ranks_equal_one_process(job):
    config, check = job
    table = two_hosts(f"mpirun-two-hosts 2 {TRAINER} {config}").err
    rows = [line.split() for line in table.splitlines() if line[:2] in ("0 ", "1 ", "2 ", "3 ")]
    assert [(row[1], row[4]) for row in rows] == [("one", "mpi")] * 2 + [("two", "mpi")] * 2
    check()


# A second cable between the two hosts.
SECOND_CABLE = """
    on-host two ip link add fast type veth peer name fast netns $$
    ip address add 10.88.0.1/24 dev fast; ip link set fast up
    on-host two 'ip address add 10.88.0.2/24 dev fast; ip link set fast up'
    until ip link show fast | grep -q 'state UP'; do sleep 0.01; done
"""


@pytest.mark.cpu_build
@pytest.mark.parametrize(("interface", "network"), [("", "10.77.0"), ("fast", "10.88.0")])
def test_on_two_hosts_each_rank_listens_on_one_interface(job, tmp_path, interface, network):
    # Open MPI has only TCP sockets, so those for UDP are ours.
    script = f"""{SECOND_CABLE}
        export LOCKSTEP_SOCKET_IFNAME={interface}
        mpirun-two-hosts 1 -x LOCKSTEP_SOCKET_IFNAME {TRAINER} {job[0]} train.epochs=1e6 >&2 &
        until [ -s {tmp_path}/job/metrics.jsonl ]; do kill -0 $!; sleep 0.1; done
        cat /proc/net/udp*; on-host two cat /proc/net/udp*"""
    assert sorted(listening(two_hosts(script).out).values()) == [f"{network}.1", f"{network}.2"]


@pytest.mark.cpu_build
@pytest.mark.parametrize("second_host", ["one", "two"])
def test_ranks_meet_at_master_addr_without_local_world_size(job, tmp_path, second_host):
    command = f"{TRAINER} {job[0]} train.epochs=1e6"
    script = f"""{SECOND_CABLE}
        export WORLD_SIZE=2 MASTER_ADDR=10.88.0.1 MASTER_PORT=29500 LOCKSTEP_TIMEOUT_S=30
        RANK=0 {command} >&2 & first=$!
        until [ $(grep -c ' 0A ' /proc/net/tcp) = 2 ]; do kill -0 $first; sleep 0.05; done
        cat /proc/net/tcp*; echo TRAINS
        RANK=1 {"on-host two" if second_host == "two" else ""} {command} >&2 &
        until [ -s {tmp_path}/job/metrics.jsonl ]; do kill -0 $first || exit 0; sleep 0.1; done
        cat /proc/net/[tu][cd]p*"""
    result = two_hosts(script)
    at_start, in_training = (set(listening(part).values()) for part in result.out.split("TRAINS\n"))
    assert at_start == {"10.88.0.1"}
    if second_host == "one":
        assert in_training == {"127.0.0.1"}
    else:
        # They have met, and have found that CPU ranks need MPI for this.
        assert result.err.count("CPU ranks on several hosts need MPI") == 1


@pytest.mark.cpu_build
def test_a_cut_link_ends_in_a_report(job, tmp_path):
    script = f"""
        mpirun-two-hosts 2 {TRAINER} {job[0]} train.epochs=1e6 distributed.timeout_s=2 &
        until [ -s {tmp_path}/job/metrics.jsonl ]; do sleep 0.1; done
        ip link set one down
        # mpirun itself goes on waiting for the other host, but no rank may.
        timeout 12 sh -c 'while grep -qsx trainer /proc/*/comm; do sleep 0.1; done'
        sleep 0.5"""
    result = two_hosts(script)
    assert "missing: rank 2, rank 3\n" in result.err, result.err
