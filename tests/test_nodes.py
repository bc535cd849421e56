"""Several launched processes on loopback: how they meet, whom they refuse, and what follows a loss."""

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from api_support import CPU, edit_json, refusal
from checkpoints import make_checkpoint
from nodes import KEY, error_of, free_port, group_in, stop
from ranks import (
    AWKWARD,
    SMALL_GPU,
    check_against_one_rank,
    environment_of,
    processes_marked,
    run,
    status_of,
    wait_until,
    workers_of,
)
from streams import KINDS, ROUTE, answer, health, metric, wait_for_tokens
from support import LOCKSTEP, serve

LONG = {"max_tokens": 1500, "temperature": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD)


@pytest.fixture
def group(tmp_path):
    with group_in(tmp_path) as group:
        yield group


def listening_addresses(port):
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        if Path(f"/proc/net/{name}").exists()
        for line in Path(f"/proc/net/{name}").read_text().splitlines()
    ]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


@pytest.mark.parametrize(
    ("count", "flags"), [(2, ["-tp", 2]), (2, ["-pp", 2, "-tp", 2]), (4, ["-dp", 2, "-pp", 2])], ids=str
)
def test_nodes_give_the_answers_of_one_process(model, group, count, flags):
    nodes = group.serve(model, *CPU, *flags, count=count)
    with serve(model, *CPU, *flags) as alone:
        for kind in KINDS:
            assert answer(nodes[0], **kind) == answer(alone, **kind)
        assert [len(workers_of(node)) for node in nodes] == [len(workers_of(alone)) // count] * count
    assert not listening_addresses(group.port)
    stop(*nodes)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param(CPU, id="cpu"),
        pytest.param((*SMALL_GPU, "--devices", "0,0", "--comm", "nccl"), id="cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("launcher", "layout"), [("torchrun", "-tp"), ("torchrun", "-pp"), ("mpirun", "-tp"), ("mpirun", "-pp")]
)
def test_launchers_start_the_nodes(model, group, device, launcher, layout):
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-port={group.port} --no-python"
    command = [sys.executable, *torchrun.split()] if launcher == "torchrun" else mpirun(group)
    on_gpu = device != CPU
    command += [LOCKSTEP, "serve", model, *device, layout, 2, "--port", 0]
    launched = group.launch(*command, LOCKSTEP_FAULTS="own-machine" * on_gpu)
    launched.wait_until_ready(120)
    assert f"other nodes at 127.0.0.1 port {group.port + (launcher == 'torchrun')}" in launched.log
    assert ("go by NCCL" in launched.log) == on_gpu
    with serve(model, *(SMALL_GPU if on_gpu else CPU)) as one_rank:
        check_against_one_rank(launched, one_rank, 4)
    [worker] = workers_of_second_node(group)
    os.kill(int(status_of(worker)["PPid"]), signal.SIGKILL)
    assert launched.process.wait(30) != 0 and "node 1 (" in launched.log.split("is lost")[0].splitlines()[-1]


def mpirun(group):
    if not shutil.which("mpirun"):
        pytest.skip("no mpirun")
    return (
        f"mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 -x MASTER_PORT={group.port}".split()
    )


def workers_of_second_node(group):
    return [
        pid
        for pid in processes_marked(str(group.folder))
        if Path(f"/proc/{pid}/cmdline").read_text().endswith("\0worker\0")
        and "1" in map(environment_of(pid).get, ("RANK", "OMPI_COMM_WORLD_RANK"))
    ]


def test_a_signal_to_mpirun_lets_requests_finish(model, group):
    launched = group.launch(*mpirun(group), LOCKSTEP, "serve", model, *CPU, "-pp", 2, "--port", 0)
    launched.wait_until_ready(120)
    undisturbed = answer(launched)
    with ThreadPoolExecutor() as pool:
        [worker] = workers_of_second_node(group)
        os.kill(worker, signal.SIGSTOP)
        running = pool.submit(answer, launched)
        wait_until(lambda: metric(launched, "num_requests_running") == 1)
        launched.process.terminate()
        launched.process.wait(30)  # by when it has sent SIGKILL
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGCONT)
        assert running.result() == undisturbed


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (
            "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_STEP_NODELIST=127.0.0.[2-3,7],other",
            "at 127.0.0.2 port",
        ),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_STEP_NODELIST=127.0.[1-2].[3,4]", "at 127.0.1.3 port"),
        ("PMI_SIZE=2 PMI_RANK=1 MASTER_ADDR=127.0.0.4", "at 127.0.0.4 port"),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 WORLD_SIZE=2 RANK=1", "at 127.0.0.1 port"),
        ("WORLD_SIZE=two RANK=1", "WORLD_SIZE cannot be 'two'"),
        ("WORLD_SIZE=3 RANK=1", "3 nodes cannot share the ranks evenly"),
        ("WORLD_SIZE=2 RANK=1 LOCKSTEP_CLUSTER_KEY=", "set LOCKSTEP_CLUSTER_KEY"),
    ],
)
def test_the_launchers_variables_are_read(model, variables, words):
    env = {"LOCKSTEP_CLUSTER_KEY": KEY, "MASTER_PORT": str(free_port())} | dict(
        each.split("=") for each in variables.split()
    )
    result = run("serve", model, *CPU, "-tp", 2, "--dist-timeout", 0.1, **env)
    assert result.returncode != 0 and words in result.stderr.splitlines()[-1] + result.stderr.splitlines()[0]


@pytest.mark.parametrize(
    ("variables", "flags"),
    [({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, []), ({"WORLD_SIZE": "2", "RANK": "1"}, ["--nnodes", 1])],
)
def test_a_batch_script_or_one_node_serves_alone(model, variables, flags):
    with serve(model, *CPU, *flags, env=variables) as server:
        assert health(server) == 200


def test_a_missing_node_is_named(model, group):
    words = (model, *CPU, "-tp", 4, "--dist-timeout", 1.5)
    third, first = group.node(2, *words, count=4), group.node(0, *words, count=4)
    wanted = f"missing after 1.5 s at 127.0.0.1 port {group.port} (see --dist-timeout): node 1, node 3"
    assert wanted in error_of(first) and wanted in error_of(third)
    assert f"node 0 is missing at 127.0.0.1 port {group.port}" in error_of(group.node(1, *words, count=4))


def test_a_node_that_waits_can_be_stopped(model, group):
    words = (model, *CPU, "-tp", 3)
    early = group.node(1, *words, count=3)
    wait_until(lambda: "waiting up to" in early.log)
    stop(early)

    first, second = (group.node(rank, *words, count=3) for rank in (0, 1))
    wait_until(lambda: "has joined" in first.log and "has reached node 0" in second.log)
    stop(second)
    assert ") is lost: it was told to stop" in error_of(first)


def test_only_holders_of_the_key_get_in_and_others_keep_nobody_out(model, group):
    words = (model, *CPU, "-tp", 2)
    first = group.node(0, *words)
    assert wait_until(lambda: listening_addresses(group.port)) == ["0100007F"]
    assert "another LOCKSTEP_CLUSTER_KEY" in error_of(group.node(1, *words, LOCKSTEP_CLUSTER_KEY=KEY + "!"))
    with contextlib.ExitStack() as strangers:
        for message in [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(64), bytes(range(256))] * 50:
            strangers.enter_context(socket.create_connection(("127.0.0.1", group.port))).sendall(message)
        second = group.node(1, *words)
        first.wait_until_ready(60)
    assert answer(first) and first.log.count("was turned away") == 16
    first.process.terminate()
    assert first.process.wait(30) == second.process.wait(30) == 0


@pytest.mark.parametrize(
    ("greeting", "words"),
    [
        (b"SSH-2.0".ljust(48), "another program answers"),
        (b"lockstep nodes".ljust(48, b"\0"), "another version of lockstep"),
        (b"lockstep wire 2\0" + bytes(32), "another program answers"),  # a public key that hides nothing
        (b"lockstep wire 2\0" + bytes(range(32)), "another LOCKSTEP_CLUSTER_KEY"),
    ],
)
def test_a_node_obeys_only_a_holder_of_the_key(model, group, greeting, words):
    with socket.create_server(("127.0.0.1", group.port)) as listener:
        second = group.node(1, model, *CPU, "-tp", 2)
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
            reply = connection.recv(64, socket.MSG_WAITALL)
            connection.sendall(reply[32:])  # its own proof
            assert words in error_of(second) and KEY.encode() not in reply


def test_a_taken_port_or_a_foreign_address_is_named(model, group):
    with socket.create_server(("127.0.0.1", group.port)):
        assert "another --master-port" in error_of(group.node(0, model, *CPU, "-tp", 2))
    assert "must be an address of node 0" in error_of(
        group.node(0, model, *CPU, "-tp", 2, "--master-addr", "192.0.2.1")
    )


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        (["--max-model-len", 99], "--max-model-len: node 0 has none, but node 1 ("),
        (["--enforce-eager"], "--enforce-eager: node 0 has off"),
        (["--comm", "host"], "--comm: node 0 has auto"),
        (["-tp", 1, "-pp", 2], "--tensor-parallel-size: node 0 has 2"),
        (["--kv-cache-dtype", "fp8"], "--kv-cache-dtype"),
        (["--hf-overrides.rope_theta", 5], "--hf-overrides: node 0 has none"),
        ("config", "the model's config.json"),
        ("weights", "the model's weights"),
        ("build", "the build: node 0 has lockstep 0."),
    ],
    ids=str,
)
def test_nodes_that_differ_are_refused_by_name(model, group, tmp_path, difference, words):
    other, program = (
        make_checkpoint(tmp_path / "other", seed=difference == "weights", files=3, **AWKWARD),
        LOCKSTEP,
    )
    if difference == "config":
        edit_json(other / "config.json", rope_theta=5)
    if difference == "build":
        digest = run("--version").stdout.split("source ")[1][:12].encode()
        program = Path(shutil.copy(LOCKSTEP, tmp_path))
        program.write_bytes(LOCKSTEP.read_bytes().replace(digest, b"0" * 12))
    flags = difference if isinstance(difference, list) else []
    nodes = (
        group.node(0, model, *CPU, "-tp", 2),
        group.node(1, other, *CPU, "-tp", 2, *flags, program=program),
    )
    assert all(f"the nodes differ in {words}" in error_of(node) for node in nodes)


def test_nodes_may_differ_in_their_folder_and_in_what_only_the_first_uses(model, group, tmp_path):
    other = make_checkpoint(tmp_path / "other", files=3, **AWKWARD)
    config = other / "config.json"
    config.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(config.read_text()), indent=7).replace("\n", "\r\n").encode()
    )
    first = group.node(
        0, model, *CPU, "-tp", 2, "--served-model-name", "mine", "--dist-init-addr", f"localhost:{group.port}"
    )
    second = group.node(1, other, *CPU, "-tp", 2, "--headless", "--master-addr", "localhost")
    first.wait_until_ready(60)
    stop(first, second)


def test_two_nodes_cannot_have_one_rank(model, group):
    nodes = [group.node(rank, model, *CPU, "-dp", 3, count=3) for rank in (0, 1, 1)]
    assert all("give each its own --node-rank" in error_of(node) for node in nodes)


@pytest.mark.parametrize(
    ("victim", "fault", "words"),
    [
        (1, signal.SIGKILL, ") is lost: its connection has closed"),
        (1, signal.SIGTERM, ") is lost: it was told to stop"),
        (0, signal.SIGKILL, "node 0 is lost: its connection has closed"),
    ],
)
def test_a_lost_node_ends_the_other(model, group, victim, fault, words):
    nodes = group.serve(model, *CPU, "-pp", 2)
    nodes[victim].process.send_signal(fault)
    assert words in error_of(nodes[1 - victim], 10)


def test_a_silent_node_is_named_and_its_requests_fail(model, group):
    first, second = group.serve(model, *CPU, "-tp", 2)
    second.process.send_signal(signal.SIGSTOP)
    assert "is lost: it has been silent for 15 s" in refusal(first, ROUTE, 500, prompt=[1])["message"]
    assert "node 1 (" in error_of(first)
    second.process.send_signal(signal.SIGCONT)
    assert "node 0" in error_of(second)


def test_a_worker_of_another_node_is_replaced(model, group):
    first, second = group.serve(model, *CPU, "-pp", 2, "--step-timeout", 1.5)
    wanted = answer(first)
    for fault, words in (
        (signal.SIGKILL, ") was ended by signal 9"),
        (signal.SIGSTOP, ") was stopped by a signal"),
    ):
        [worker] = workers_of(second)
        os.kill(worker, fault)
        assert answer(first) == wanted and words in first.log and status_of(worker) is None
    assert first.log.count("restarting the workers: worker 1 on node 1 (") == 2
    first.process.terminate()
    assert first.process.wait(30) == second.process.wait(30) == 0


def test_the_requests_of_a_lost_machine_move_to_the_other(model, group):
    first, second = group.serve(model, *CPU, "-dp", 2, LOCKSTEP_FAULTS="own-machine")
    with ThreadPoolExecutor() as pool:
        wanted = list(pool.map(lambda token: answer(first, prompt=[token], **LONG), (1, 2)))
        answers = [pool.submit(answer, first, prompt=[token], **LONG) for token in (1, 2)]
        wait_until(lambda: metric(first, "num_requests_running") == 2)
        wait_for_tokens(first)
        second.process.kill()
        assert [each.result() for each in answers] == wanted
    assert health(first) == 200 and "engine 1: giving up: node 1 (" in first.log
    first.process.terminate()


@pytest.mark.parametrize("hangups", [0, 2])
def test_a_signal_to_all_nodes_lets_requests_finish(model, group, hangups):
    first, second = group.serve(model, *CPU, "-pp", 2)
    with ThreadPoolExecutor() as pool:
        [worker] = workers_of(second)
        os.kill(worker, signal.SIGSTOP)
        running = pool.submit(answer, first)
        wait_until(lambda: metric(first, "num_requests_running") == 1)
        for ending in [signal.SIGHUP] * hangups + [signal.SIGTERM]:
            second.process.send_signal(ending)
            first.process.send_signal(ending)
            time.sleep(0.1)
        time.sleep(0 if hangups else 2.5)  # longer than a node stays when it alone is told to stop
        os.kill(worker, signal.SIGCONT)
        assert running.result()[-1]["finish_reason"] == "length"
    assert first.process.wait(30) == second.process.wait(30) == 0


def test_cpus_of_different_machines_cannot_share_an_engine(model, group):
    nodes = [group.node(rank, model, *CPU, "-pp", 2, LOCKSTEP_FAULTS="own-machine") for rank in (0, 1)]
    assert all("only through NCCL, which needs GPUs" in error_of(node) for node in nodes)


def test_a_node_divides_only_the_threads_that_it_was_given(model, group):
    nodes = group.serve(model, *CPU, "-tp", 4, OMP_NUM_THREADS="4")
    assert {environment_of(pid)["OMP_NUM_THREADS"] for node in nodes for pid in workers_of(node)} == {"2"}
    stop(*nodes)
