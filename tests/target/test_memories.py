"""[[memory]] in board.toml: weights in flash, and the arenas and stacks in SRAM."""

import io
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import hand_model
import tvm_qwen
from command_line import CHECKPOINT
from hand_model import Mischief, check_affine, misbehave
from tvm_qwen.package.program import Tensor
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.target.board import PAGE_BYTES, load_board
from tvm_qwen.target.memory_map import PLACEMENTS, plan_memory
from tvm_qwen.target.simulator import lacking_memory

MIB = 2**20
ARENAS = ["workspace", "stacks", "cache"]
QEMU = "qemu-system-riscv64 -m {ram_mib} -nographic -bios none -kernel {elf}"
LOADER = " -device loader,file={weights_file},addr={weights_address},force-raw=on"


def memory(name="flash", base=0x2200_0000, size=32 * MIB, holds=("weights",), more=""):
    keys = f'name = "{name}"', f"base = {base}", f"size = {size}", f"holds = {list(holds)}", more
    return "\n".join(["[[memory]]", *keys, ""])


FLASH = memory(more="read_only = true\nbytes_per_second = 50e6")
SRAM = memory("sram", 0x9000_0000, 4 * MIB, ARENAS)
FAR_SRAM = memory("sram", 0x10_0000_0000, 4 * MIB, ARENAS)


def board_with(folder, *memories, like="qemu-virt"):
    """With 256 MiB of RAM."""
    toml = tvm_qwen.new_board(folder / "board", like).path / "board.toml"
    text = re.sub(r"max_bytes = \S+", f"max_bytes = {256 * MIB}", toml.read_text())
    toml.write_text("\n".join([text, *memories]))
    return str(toml.parent)


def make_run(project, typed=b""):
    command = ["make", "-s", "-C", project, "run"]
    done = subprocess.run(command, input=typed, capture_output=True, check=False)
    return (done.stdout + done.stderr).decode(errors="replace").replace("\r", "")


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spread")
    return hand_model.build(folder / "p", board_with(folder, FLASH, SRAM), 2)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([memory(base=0x8000_0000)], r"flash overlaps \[ram\], .* to 0x90000000; move it$"),
        ([memory(base=0x8800_0000)], "or lower ram.max_bytes"),
        ([memory(base=0x0FFF_F000)], "flash overlaps the UART"),
        ([FLASH, memory("sram", 0x23FF_F000, holds=ARENAS)], "flash and sram overlap"),
        ([FLASH, memory("sram", 0)], "flash and sram both hold weights"),
        ([FLASH, memory(base=0, holds=ARENAS)], "two memories have the name flash"),
        ([memory(holds=["code"])], "holds 'code'; give any of weights, cache, workspace, stacks"),
        ([memory(holds=["cache", "cache"])], "lists cache twice"),
        ([memory(holds=["stacks"], more="read_only = true")], "read-only, so cannot hold stacks"),
        ([memory(base=0x2200_0040)], "the base 0x22000040, no multiple of 4096"),
        ([memory(size=100)], "the size 0x64, no multiple of 4096"),
        ([memory(size=0)], "a size of 0"),
        ([memory(more="bytes_per_second = 0")], "of the memory flash must be a finite number"),
        ([memory(r"a\nb")], "needs a name, on one line"),
        ([memory("ram")], r"has the name of \[ram\]"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        load_board(board_with(tmp_path, *tables))


def test_a_hosted_board_has_only_ram(tmp_path):
    with pytest.raises(InputError, match="is for bare-metal boards"):
        load_board(board_with(tmp_path, FLASH, like="host"))


def test_each_part_lies_in_its_memory_and_a_memory_can_be_filled(tmp_path):
    sram = memory("sram", 0, MIB, ["workspace"])
    board = load_board(board_with(tmp_path, FLASH, sram, memory("idle", MIB, MIB, ["cache"])))
    room = MIB - PAGE_BYTES
    plan = plan_memory(board, 1, [31 * MIB], 8, 0, room, 0)
    assert (plan.weights.address, plan.workspace.end) == (0x2200_0000, MIB)
    assert [each.name for each in plan.memories] == ["flash", "sram"]
    assert plan.ram.size < 31 * MIB < plan.qemu_ram.size
    assert not any(map(plan.under_device_tree, PLACEMENTS))
    with pytest.raises(InputError, match=r"of sram \(workspace .* which is 1 byte less"):
        plan_memory(board, 1, [31 * MIB], 8, 0, room + 1, 0)


def test_a_refusal_goes_by_memory_and_offers_flags_that_fit(tmp_path):
    board = board_with(tmp_path, FLASH, memory("sram", 0, 64 * 1024, ["cache"]))
    flags = {"target": board, "max_batch": 1, "numerics": "int4"}
    with pytest.raises(InputError) as caught:
        tvm_qwen.inspect(CHECKPOINT, max_length=256, **flags)
    message = str(caught.value)
    assert re.match(r"the model needs .* of sram \(KV cache .*\), but it has 64.0 KiB", message)
    assert re.search(r"room for its .* of RAM \(.*stacks.*\) and .* of flash \(weights", message)
    length = int(re.search(r"fits with --cache-bits 16 --max-length (\d+)", message)[1])
    found = tvm_qwen.inspect(CHECKPOINT, max_length=length, cache_bits=16, **flags)
    assert 32 * 1024 < found.memory_map.state.size < 64 * 1024


def test_a_language_model_validates_and_chats_from_flash_and_sram(cli, tmp_path, monkeypatch):
    board, flags = board_with(tmp_path, FLASH, FAR_SRAM), {"max_length": 96, "chunk_rows": 16}
    package = tvm_qwen.compile(CHECKPOINT, tmp_path / "a,b", target=board, harts=2, **flags).package
    assert tvm_qwen.validate(package, reference=CHECKPOINT).verdict == "PASS"

    found = tvm_qwen.inspect(package, memory_bytes_per_second=1e6)
    work = found.estimate.decode.work
    seconds = work.weight_bytes / 50e6 + work.cache_bytes / 1e6
    assert found.estimate.decode.tokens_per_second == pytest.approx(1 / seconds)
    assert found.estimate.decode.doubling["bandwidth"] == pytest.approx(2 / seconds)
    table = cli("inspect", package.path).out
    assert re.search(r"weights +flash +0x22000000.*\n(.*\n)*.*stacks +sram +0x1000000000", table)

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    answer = cli("chat", package.path, "--greedy", "--max-new-tokens", 8).out
    project = tmp_path / "project"
    cli("export", package.path, "-o", project, "--app", "chat", "--greedy", "--max-new-tokens", 8)

    assert answer.strip()
    assert answer.strip() in make_run(project, b"Hi\n/exit\n")
    with (project / "weights-0x22000000.bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"wrong")
    assert "the weights in flash are missing or wrong; put weights-0x22000000.bin" in make_run(
        project
    )


def test_nothing_writes_to_a_read_only_memory(spread):
    bias = Tensor("bias", "int64", (), "weights", spread.memory_map.weight_offsets[-1])
    with Guest(spread, machine=QEMU + " -M virt -smp 2" + LOADER) as guest:
        assert guest.weight_bytes_sent == 0
        assert guest.read(bias) == hand_model.BIAS[0]
        with pytest.raises(InputError, match="flash, which is read-only"):
            guest.write(bias, 0)
        with pytest.raises(TvmQwenError, match=r"refused .* or is read-only"):
            list(guest.link.writing(spread.metadata.address_of(bias), memoryview(b"0")))
        check_affine(guest)


def test_a_flash_that_is_empty_wrong_or_absent_is_named(spread, tmp_path):
    wrong = shutil.copy(spread.path / "weights-0x22000000.bin", tmp_path)
    with open(wrong, "r+b") as file:  # noqa: PTH123
        file.write(b"?")
    remedy = r"and it is read-only; program it with .*weights-0x22000000\.bin at 0x22000000"
    for machine, message in {
        "virt": f"in flash are missing or wrong, {remedy}",
        "virt" + LOADER.replace("{weights_file}", wrong): f"are wrong from 0x22000000, {remedy}",
    }.items():
        with (
            pytest.raises(GuestError, match=message),
            Guest(spread, machine=f"{QEMU} -smp 2 -M {machine}"),
        ):
            pass


def test_qemu_refuses_a_memory_that_its_machine_lacks(tmp_path):
    name = "Zoë's $(SRAM) #2"
    board = board_with(tmp_path, memory(name, 0x0800_0000, MIB))
    package = hand_model.build(tmp_path / "p", board)
    with (
        pytest.raises(InputError, match=r"no memory from 0x8000000 .* within 0x20000000"),
        Guest(package),
    ):
        pass
    with (
        pytest.raises(
            GuestError, match=re.escape(f"check that the machine has {name} at 0x8000000")
        ),
        Guest(package, machine=QEMU + " -M virt"),
    ):
        pass
    assert f"where {name} lies" in make_run(tvm_qwen.export(package, tmp_path / "project"))


@pytest.mark.parametrize("cc", [None, "riscv64-unknown-elf-gcc"])
def test_sram_below_ram_takes_weights_and_guards_its_stacks(tmp_path, cc):
    lim = memory("lim", 0x0800_0000, 2 * MIB, ["weights", *ARENAS])
    package = hand_model.build(tmp_path / "p", board_with(tmp_path, lim, like="sifive-u"), 2, cc=cc)
    with Guest(package, machine=QEMU + " -M sifive_u -smp 3") as guest:
        assert guest.weight_bytes_sent > 0
        check_affine(guest)
    for mischief in (Mischief.RECURSION, Mischief.BIG_FRAME):
        with Guest(package) as guest:
            check_affine(guest)
            with pytest.raises(GuestError, match="stack overflow"):
                misbehave(guest, mischief)


def test_stacks_far_above_ram_are_guarded_by_paging(tmp_path):
    board = board_with(tmp_path, FLASH, FAR_SRAM, like="qemu-virt-sbi")
    with Guest(hand_model.build(tmp_path / "p", board, 2)) as guest:
        check_affine(guest)
        with pytest.raises(GuestError, match="stack overflow"):
            misbehave(guest, Mischief.RECURSION, 2)


def test_a_package_cannot_name_a_memory_that_its_board_lacks(spread):
    with pytest.raises(ValueError, match="that the board lacks"):
        replace(spread.metadata, board=load_board("qemu-virt").spec)


def test_rocket_stands_in_for_the_memories_within_its_ram(tmp_path):
    flash = memory(base=0xA000_0000, more="read_only = true")
    package = hand_model.build(tmp_path / "p", board_with(tmp_path, flash, SRAM, like="rocket"))
    with Guest(package) as guest:
        check_affine(guest, rows=2)
    elsewhere = load_board(board_with(tmp_path / "p2", FLASH, like="rocket"))
    assert "move flash at 0x22000000" in lacking_memory(plan_memory(elsewhere, 1, [8], 8, 8, 8, 0))
