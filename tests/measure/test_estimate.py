"""`inspect --estimate`, against sums worked out from each model's config.json."""

import json

import numpy as np
import pytest
from onnx import helper

import tvm_qwen
from command_line import CHECKPOINT, DATA, save_graph
from host_tools import changed_board

CHIP = ("--clock-hz", "1e9", "--macs-per-cycle", "4", "--memory-bytes-per-second")


class Sizes:
    def __init__(self, folder):
        c = json.loads((folder / "config.json").read_text())
        width, depth = c["hidden_size"], c["head_dim"]
        self.queries, self.keys = c["num_attention_heads"] * depth, c["num_key_value_heads"] * depth
        self.layers, self.head = c["num_hidden_layers"], c["vocab_size"] * width
        dense = len(c.get("mlp_only_layers", range(self.layers)))
        self.body = self.layers * 2 * width * (self.queries + self.keys)
        self.body += dense * 3 * width * c["intermediate_size"]
        if dense < self.layers:
            experts = 3 * c["num_experts_per_tok"] * c["moe_intermediate_size"]
            self.body += (self.layers - dense) * width * (c["num_local_experts"] + experts)


def test_a_package_counts_its_matrices_and_its_cache(cli, language):
    found = cli("inspect", language, "--estimate", "--prompt-tokens", 40, "--json").json["estimate"]
    sizes, prefill, decode = Sizes(CHECKPOINT), found["prefill"], found["decode"]
    per_seen = 2 * sizes.layers * sizes.queries
    assert decode["macs"] == sizes.body + sizes.head + 41 * per_seen
    assert prefill["macs"] == 40 * sizes.body + sizes.head + sum(range(41)) * per_seen
    # Its weights are BF16. Panels are padded, and each column has a header and a list.
    assert 1 <= decode["weight_bytes"] / (2 * (sizes.body + sizes.head)) < 2
    assert 1 <= decode["cache_bytes"] / (41 * 8 * sizes.layers * sizes.keys) < 1.5
    assert prefill["cache_bytes"] == decode["cache_bytes"] // 41 * (16 + 32 + 40)
    assert decode["bytes"] == decode["weight_bytes"] + decode["cache_bytes"]
    assert "tokens_per_second" not in decode


@pytest.mark.parametrize(("bandwidth", "bound"), [(1e9, "memory"), (1e12, "compute")])
def test_the_lower_limit_binds(cli, language, bandwidth, bound):
    decode = cli("inspect", language, *CHIP, bandwidth, "--json").json["estimate"]["decode"]
    rate = min(4e9 / decode["macs"], bandwidth / decode["bytes"])
    assert (decode["bound"], decode["tokens_per_second"]) == (bound, pytest.approx(rate))
    assert "upper bound" in cli("inspect", language, *CHIP, bandwidth).out


def test_a_token_reads_only_its_own_experts():
    folder = DATA / "checkpoints" / "qwen3-moe"
    found, sizes = tvm_qwen.inspect(folder, estimate=True, prompt_tokens=1), Sizes(folder)
    work = found.estimate.decode.work
    assert work.macs == sizes.body + sizes.head + 2 * 2 * sizes.layers * sizes.queries
    assert 1 <= work.weight_bytes / (4 * (sizes.body + sizes.head)) < 1.4


def test_a_graph_reads_its_weights_as_stored_and_takes_the_boards_figures(tmp_path):
    random = np.random.default_rng(0)
    constants = {"table": random.random((999, 256), "f4"), "w": random.random((256, 256), "f4")}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    ports = {"ids": ("int64", [1, 5])}, {"y": ("float32", [1, 5, 256])}
    model = save_graph(tmp_path / "model.onnx", nodes, *ports, constants)
    exact = tvm_qwen.inspect(model, estimate=True, numerics="fp32").estimate.prefill
    assert (exact.tokens, exact.work.macs) == (5, 5 * 256 * 256)
    assert exact.work.bytes == 4 * 256 * 256 + 5 * (4 * 256 + 8)

    figures = "clock_hz = 1_000_000\nmacs_per_cycle = 0.5\n[ram]"
    board = str(changed_board(tmp_path, "[ram]", figures))
    small = tvm_qwen.inspect(model, clock_hz=2e6, numerics="int8", target=board).estimate
    assert small.prefill.work.bytes < exact.work.bytes / 2.5
    assert small.prefill.limits == {"compute": pytest.approx(1e6 / 256**2)}
    assert small.decode.limits == {"compute": pytest.approx(1e6 / 256**2 / 5)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--clock-hz", "0"], "--clock-hz 0"),
        (["--memory-bytes-per-second", "nan"], "finite number above 0"),
        (["--clock-hz", "1e9"], "--macs-per-cycle"),
        (["--prompt-tokens", "97"], "from 1 to 96"),
    ],
)
def test_a_bad_figure_is_named(cli, language, words, message):
    assert cli("inspect", language, "--estimate", *words).refused(message)
