"""Pipeline and data parallelism on one node."""

import functools
import json
import os
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from api_support import CPU, edit_json
from api_support import refusal as refused_request
from checkpoints import make_checkpoint, write_json, write_weights
from ranks import (
    AWKWARD,
    PROMPTS,
    SMALL_GPU,
    check_against_one_rank,
    nccl_settings,
    refusal,
    run,
    serve_ranks,
    wait_until,
    workers_of,
)
from reference import check_accuracy
from scores import complete
from stand_ins import ON_STAND_INS, Machine
from streams import (
    KINDS,
    POISON,
    ROUTE,
    answer,
    break_worker,
    health,
    metric,
    pieces_of,
    send,
    wait_for_tokens,
)
from support import serve
from test_experts import MODELS as EXPERT_MODELS
from test_recurrent import MODELS as RECURRENT_MODELS
from test_recurrent import random_tensors as recurrent_tensors

NEW_TOKENS = 8
MODELS = {
    "dense": AWKWARD | {"num_hidden_layers": 5},
    "tied": {"architecture": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "num_hidden_layers": 3},
    "experts": EXPERT_MODELS["qwen3-moe"],
    "mla": EXPERT_MODELS["deepseek-v3"],
}
# Every kind of request, some of which begin alike.
REQUESTS = [
    kind | {"prompt": [7] * (9 * i % 40) + [i] * (1 + 31 * i % 50), "max_tokens": 30}
    for i, kind in enumerate(KINDS * 2)
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name != "recurrent":
            return make_checkpoint(folder, **MODELS[name])
        architecture, config = RECURRENT_MODELS["qwen3_next"]
        write_json(
            make_checkpoint(folder, files=0) / "config.json",
            config | {"architectures": [architecture], "model_type": "qwen3_next"},
        )
        write_weights(folder, recurrent_tensors("qwen3_next", config))
        return folder

    return functools.cache(make)


def answer_all(server):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(lambda request: answer(server, **request), REQUESTS))


@functools.cache
def answers_of_one_rank(folder):
    with serve(folder, *CPU) as server:
        return answer_all(server)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dense", ["-pp", 2]),
        ("dense", ["-pp", 5, "--max-num-batched-tokens", 9, "--num-gpu-blocks-override", 12]),
        ("dense", ["-pp", 2, "-dp", 2]),
        ("dense", ["-dp", 3]),
        ("tied", ["-pp", 3]),
        ("experts", ["-pp", 2]),
        ("mla", ["-pp", 3]),
        ("recurrent", ["-pp", 3, "--max-num-batched-tokens", 20]),
    ],
    ids=str,
)
def test_stages_and_engines_change_no_bit(checkpoint, name, flags):
    with serve_ranks(checkpoint(name), *CPU, *flags) as server:
        assert answer_all(server) == answers_of_one_rank(checkpoint(name))
        assert metric(server, "kv_cache_usage_perc") == 0 and "ERROR" not in server.log


@pytest.mark.parametrize(
    "device", [pytest.param(CPU, id="cpu"), pytest.param(SMALL_GPU, id="cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["dense", "experts"])
@pytest.mark.parametrize(("tp", "pp", "dp"), [(1, 2, 1), (2, 2, 1), (2, 1, 2)])
def test_each_layout_gives_the_scores_of_one_rank(checkpoint, device, name, tp, pp, dp):
    folder, ranks = checkpoint(name), tp * pp * dp
    flags = [
        "-tp",
        tp,
        "-pp",
        pp,
        "-dp",
        dp,
        "--devices",
        ",".join("0" * ranks),
        *["-ep"] * (name == "experts"),
    ]
    with serve(folder, *device) as one_rank, serve_ranks(folder, *device, *flags) as server:
        check_accuracy(folder, check_against_one_rank(server, one_rank, NEW_TOKENS), NEW_TOKENS)
        assert len(server.workers) == ranks
        assert all(
            "in the emulator" in line for line in re.findall("WARNING.*", server.log)
        )  # which has no IPC


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "faults", "route"),
    [
        ("nccl", "", "NCCL"),
        ("nccl-shm", "", "NCCL"),
        ("host", "", "host memory"),
        ("host", "no-host-register", "host memory"),
        ("auto", "no-memory-pools", "host memory"),
    ],
)
def test_stages_hand_over_on_each_path(checkpoint, path, faults, route):
    flags = ("-pp", 3, "--devices", "0,0,0", "--comm", path)
    with (
        serve(checkpoint("dense"), *SMALL_GPU) as one_rank,
        serve_ranks(checkpoint("dense"), *SMALL_GPU, *flags, LOCKSTEP_FAULTS=faults) as server,
    ):
        assert f"go by {route} between stages" in server.log and "WARNING" not in server.log
        check_against_one_rank(server, one_rank, NEW_TOKENS)
        for kind in KINDS:
            assert answer(server, **kind) == answer(server, **kind)


def test_a_stream_larger_than_the_slots_arrives_whole(tmp_path):
    # 600 rows of 4,096 floats take three chunks, and a MoE model's steps are not cut smaller.
    shape = EXPERT_MODELS["qwen3-moe"] | {
        "hidden_size": 4096,
        "head_dim": 16,
        "num_hidden_layers": 2,
        "num_experts": 16,
    }
    folder = make_checkpoint(tmp_path, files=0, **shape | {"moe_intermediate_size": 8})
    flags = (*CPU, "--load-format", "dummy", "--max-num-batched-tokens", 600)
    prompt = random.Random(0).choices(range(256), k=600)
    with serve(folder, *flags) as one_rank, serve(folder, *flags, "-pp", 2) as server:
        assert complete(server, [prompt], 1, echo=True) == complete(one_rank, [prompt], 1, echo=True)
        assert metric(server, "iteration_tokens_total_count") == 1


@pytest.mark.parametrize(
    ("flags", "faults", "words"),
    [
        (["-pp", 6], "", "6 stages cannot share out 5 layers"),
        (["-pp", 2], "host:wrong-sums", "sent by host memory, stage 1 got a wrong value"),
        (["-pp", 2], "host:crash", "worker 1 was ended by signal 9"),
        (["-dp", 2, "--max-model-len", 9999], "", "engine 0: --max-model-len is 9999"),
    ],
)
def test_what_cannot_be_served_gets_one_line(checkpoint, flags, faults, words):
    [line] = refusal(checkpoint("dense"), *CPU, *flags, LOCKSTEP_FAULTS=faults).splitlines()
    assert words in line


def test_a_dry_run_budgets_for_the_largest_stage(shared):
    def weights(*flags):
        model = shared / "shapes/Llama-3.1-8B-Instruct"
        log = run("serve", model, "--dry-run", "--device-memory", "80G", "--pack-bf16", "off", *flags).stderr
        return float(re.search(r"weights take ([\d.]+)", log)[1])

    # Stages of 8, 9, 9 and 6 layers of 0.406 GiB. The first also has the embedding, of 0.979.
    assert weights() == 14.96 and weights("-pp", 4) == 4.23 and weights("-dp", 4) == 14.96


@pytest.mark.parametrize(
    ("faults", "flags", "words"),
    [
        ("", ["-pp", 2], "Path nccl for 2 ranks: NCCL with P2P over NVLink"),
        ("nccl:wrong-sums", ["-pp", 2], "Path nccl-shm for"),
        ("no-memory-pools", ["-pp", 2], "Path host for 2 ranks: copies through host memory"),
        ("", ["-pp", 2, "-tp", 2], "Path custom for 4 ranks"),
        ("nccl:fail", ["-pp", 2, "-tp", 2], "over NVLink, without NCCL"),
    ],
)
def test_stages_obey_the_verdict_on_the_hardware(checkpoint, tmp_path, faults, flags, words):
    machine = Machine(tmp_path)
    machine.set(gpus=4, nvlink_group=4)
    with serve_ranks(
        checkpoint("dense"), *flags, program=ON_STAND_INS, LOCKSTEP_FAULTS=faults, **machine.environment
    ) as server:
        assert complete(server, PROMPTS, 2, echo=False)[0]["completion_tokens"] == 6
        assert words in server.log and "between stages" in server.log
        assert ("NCCL_P2P_DISABLE" in nccl_settings(server.workers[0])) == ("nccl-shm" in words)


def test_only_ranks_that_talk_need_a_link(tmp_path):
    machine = Machine(tmp_path)
    machine.set(gpus=4, nvlink_group=2)
    assert machine.examine("-tp", "4")[0]["path"] == "nccl"
    report, facts = machine.examine("-tp", "2", "-pp", "2")
    assert report["path"] == "custom" and (facts["ranks"], facts["stages"]) == (4, 2)
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert "Verdict: custom" in run("doctor", "--facts", tmp_path / "report.json").stdout


def test_engines_need_gpus_of_their_own(checkpoint, tmp_path):
    machine = Machine(tmp_path)
    options = machine.environment | {"program": ON_STAND_INS}
    assert "4 ranks need as many GPUs, but only 2" in refusal(
        checkpoint("dense"), "-dp", 2, "-tp", 2, **options
    )
    with serve_ranks(checkpoint("dense"), "-dp", 2, **options) as server:
        assert server.log.count("Path single for 1 rank") == 2 and len(machine.callers("cuInit")) == 2


def test_a_chat_stays_with_the_engine_that_holds_it(checkpoint):
    with serve(checkpoint("dense"), *CPU, "-dp", 3) as server:
        for turn in range(1, 4):
            for chat in range(4):
                usage = server.post(ROUTE, prompt=[chat] * (32 * turn + 1), max_tokens=1)["usage"]
                assert (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) == 32 * (turn - 1)


@pytest.mark.parametrize("flags", [("-pp", 3), ("-dp", 3), ("-dp", 2, "-pp", 2)], ids=str)
def test_kills_under_load_change_no_answer(checkpoint, flags):
    chance, over = random.Random(1), threading.Event()

    def repeat(request):
        contents = [send(server, **request)]
        while not over.is_set():
            contents.append(send(server, **request))
        return contents

    with serve_ranks(checkpoint("dense"), *CPU, *flags) as server, ThreadPoolExecutor(len(REQUESTS)) as pool:
        streams = [pool.submit(repeat, request) for request in REQUESTS]
        try:
            for _ in range(10):
                wait_for_tokens(server)
                time.sleep(chance.uniform(0, 0.02))
                break_worker(server, chance, signal.SIGKILL)
        finally:
            over.set()
        for stream, pieces in zip(streams, answers_of_one_rank(checkpoint("dense")), strict=True):
            assert all(pieces_of(content) == pieces for content in stream.result())
        assert metric(server, "kv_cache_usage_perc") == 0


def unfinished(server):
    return metric(server, "num_requests_running") + metric(server, "num_requests_waiting")


def test_the_requests_of_an_engine_that_stays_down_move_to_the_other(tmp_path):
    folder = make_checkpoint(tmp_path, files=0)
    requests = [{"prompt": [i + 1] * 5, "max_tokens": 300} for i in range(4)]
    with (
        serve_ranks(folder, *CPU, "-dp", 2, "--load-format", "dummy", status=1) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        wanted = [answer(server, **request) for request in requests]
        edit_json(folder / "config.json", vocab_size=300)  # so that no worker can start again
        os.kill(server.workers[0], signal.SIGSTOP)
        answers = [pool.submit(answer, server, **request) for request in requests]
        wait_until(lambda: 0 < unfinished(server) == sum(not each.done() for each in answers) < 4)
        os.kill(server.workers[0], signal.SIGKILL)
        assert [each.result() for each in answers] == wanted and health(server) == 200

        wait_until(lambda: re.search(r"ERROR engine \d: giving up", server.log))
        assert answer(server, **requests[0]) == wanted[0] and health(server) == 200
        os.kill(*workers_of(server), signal.SIGKILL)
        assert "15 times in a row" in refused_request(server, ROUTE, 500, prompt=[1])["message"]
        assert server.process.wait(30) == 1


@pytest.mark.parametrize("flags", [("-pp", 2), ("-dp", 2)], ids=str)
def test_a_request_that_keeps_killing_workers_fails_alone(checkpoint, flags):
    innocent = {"max_tokens": 200, "allowed_token_ids": list(b"abc"), "n": 2}
    with (
        serve_ranks(checkpoint("dense"), *CPU, *flags, LOCKSTEP_FAULTS=f"token-{POISON}:crash") as server,
        ThreadPoolExecutor() as pool,
    ):
        wanted = answer(server, **innocent)
        beside = pool.submit(answer, server, **innocent)
        assert (
            "each time that they ran this request"
            in refused_request(server, ROUTE, 500, prompt=[1, POISON, 2])["message"]
        )
        assert beside.result() == wanted == answer(server, **innocent)
