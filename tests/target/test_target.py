"""Boards, memory maps and the toolchain."""

import os
import shutil
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hand_model
from tvm_qwen.system import host_limits, resources
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board import Region, load_board
from tvm_qwen.target.memory_map import plan_memory
from tvm_qwen.target.toolchain import Toolchain, write_tree

VIRT = load_board("qemu-virt")
sizes = st.integers(0, 100) | st.integers(0, 2**31) | st.integers(2**30 - 2**25, 2**30 - 2**24)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(sizes, max_size=12), st.integers(1, 16), sizes, sizes, sizes)
def test_nothing_overlaps_anything_or_the_device_tree(weights, harts, io, state, workspace):
    plan = plan_memory(VIRT, harts, weights, io, state, workspace, 1000)
    regions = [
        Region(plan.weights.address + o, s)
        for o, s in zip(plan.weight_offsets, weights, strict=True)
    ]
    assert all(plan.weights.address + 64 <= r.address <= r.end <= plan.weights.end for r in regions)
    regions += [region for name, region in plan.regions.items() if name != "weights"]
    assert all(r.address % 64 == 0 and r.end <= plan.ram.end for r in regions)
    regions.append(Region(min(plan.ram.end, 3 * 2**30) - 2**21, 2**21))
    ordered = sorted((region.address, region.end) for region in regions if region.size)
    assert all(below[1] <= above[0] for below, above in pairwise(ordered))
    assert (plan.io.size, plan.state.size, plan.workspace.size) == (io, state, workspace)
    assert plan.weight_offsets == plan_memory(VIRT, 1, weights, 0, 0, 0, 0).weight_offsets


def test_a_model_beyond_the_boards_ram_is_refused():
    with pytest.raises(InputError, match=r"KV cache 1,048,576\.0 MiB.*qemu-virt has at most"):
        plan_memory(VIRT, 1, [], 0, 2**40, 0, 0)


@pytest.mark.parametrize(
    ("target", "harts"), [("qemu-virt", 0), ("qemu-virt", 17), ("sifive_u", 5)]
)
def test_a_board_limits_its_harts(target, harts):
    with pytest.raises(InputError, match=f"--harts {harts}"):
        load_board(target).resolve_harts(harts)


@pytest.mark.parametrize(
    ("membership", "files", "harts"),
    [
        ("", {}, 16),
        ("0::/a/b", {"a/b/cpu.max": b"max 100000", "a/cpu.max": b"250000 100000"}, 3),
        ("0::/seen/from/outside", {"cpu.max": b"50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": b"200", "cpu,cpuacct/cpu.cfs_period_us": b"100"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": b"-1", "cpu/cpu.cfs_period_us": b"100"}, 16),
    ],
)
def test_auto_harts_follow_the_cgroup_quota(tmp_path, monkeypatch, membership, files, harts):
    write_tree(tmp_path, {"membership": membership.encode(), **files})
    monkeypatch.setattr(host_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert VIRT.resolve_harts("auto") == harts
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert VIRT.resolve_harts("auto") == 1


def test_usable_memory_follows_the_cgroup_limit(tmp_path, monkeypatch):
    write_tree(tmp_path, {"membership": b"0::/a", "a/memory.max": b"12345\n", "memory.max": b"max"})
    monkeypatch.setattr(host_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert host_limits.usable_memory() == 12345


def test_an_unknown_target_lists_the_boards():
    with pytest.raises(
        InputError, match="host, linux, qemu-virt, qemu-virt-sbi, rocket, sifive-u, spike, or"
    ):
        load_board("qemu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_harts", "harts", "unknown field `harts`"),
        ("base = 0x8000_0000", "", r"missing required field `base` - at `\$\.ram`"),
        ("0x8000_0000", '"low"', r"Expected `int`, got `str` - at `\$\.ram\.base`"),
        ("0x8000_0000", "-4096", r">= 0 - at `\$\.ram\.base`"),
        ("0x8000_0000", "0x8000_0001", "multiple of 4096"),
        ("format_version = 3", "format_version = 4", "format_version must be 1, 2 or 3"),
        ("[ram]", "[ram", "line 8"),
        ("width = 1", "width = 32", "uart.width is in bytes"),
        ("width = 1", "width = 4", "multiples of uart.width"),
        ("stride = 1", "stride = 0", "multiples of uart.width"),
        ("divisor = 1", "divisor = 0", "uart.divisor must be from 1"),
        ("[ram]", "paging = true\n[ram]", 'paging needs boot = "sbi"'),
        ("[ram]", 'paging = true\nboot = "sbi"\n[ram]', "must lie below 0x4000000000"),
        ("[ram]", "clock_hz = 0\n[ram]", "clock_hz must be a finite number above 0"),
        pytest.param('"virt"', "[" * 5000 + "]" * 5000, "nested more than 16 deep", id="lists"),
        pytest.param('"virt"', "{a=" * 5000 + "1" + "}" * 5000, "nested more", id="tables"),
        pytest.param("machine", "'#'." * 2000 + "a", "nested more than 16 deep", id="keys"),
        pytest.param("[qemu]", "#" * 2**20, "over 1 MiB", id="size"),
    ],
)
def test_a_mistake_in_board_toml_is_named(tmp_path, old, new, message):
    text = (resources.folder("board") / "qemu_virt/board.toml").read_text()
    (tmp_path / "board.toml").write_text(text.replace(old, new))
    with pytest.raises(InputError, match=rf"board\.toml: .*{message}"):
        load_board(str(tmp_path))


def test_brackets_in_comments_are_not_nesting(tmp_path):
    text = (resources.folder("board") / "qemu_virt/board.toml").read_text()
    (tmp_path / "board.toml").write_text(f"# it's {'[.' * 99}\n{text}")
    assert load_board(str(tmp_path)).spec == VIRT.spec


def test_assembly_shows_the_features_and_fuses_only_on_request(tmp_path):
    source = tmp_path / "kernel.c"
    source.write_text(
        '#include "tq_model.h"\n'
        "float apart(float a, float b, float c) { return a * b + c; }\n"
        "double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }\n"
        "int zeros(uint64_t a) { return __builtin_clzll(a); }\n"
    )
    assembly = Toolchain(VIRT, mcpu="+zbb").assembly(source)
    assert {"fmul.s", "fadd.s", "fmadd.d", "clz"} <= set(assembly.split())
    assert "fmadd.s" not in assembly
    assert str(tmp_path) not in assembly


def test_a_changed_board_is_not_taken_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "board/board.toml/unwritable"))
    board = shutil.copytree(resources.folder("board") / "qemu_virt", tmp_path / "board")
    images = [(hand_model.build(tmp_path / "package", board).path / "model.elf").read_bytes()]
    monkeypatch.undo()
    images.append((hand_model.build(tmp_path / "package", board).path / "model.elf").read_bytes())
    header = board / "board.h"
    header.write_text(header.read_text().replace("0x00100000", "0x00101000"))
    images.append((hand_model.build(tmp_path / "package", board).path / "model.elf").read_bytes())
    assert images[0] == images[1] != images[2]
