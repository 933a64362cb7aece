"""The QEMU options that boot a package, which supplies only names and numbers for them."""

from tvm_qwen.errors import InputError
from tvm_qwen.package.metadata import Metadata


def machine_arguments(
    metadata: Metadata, image: str, ram: str, ram_options: str, *, count_instructions: bool = False
) -> list[str]:
    """The options that boot `image` over the file `ram`, with no device but the board's own."""
    board, memory_map = metadata.board, metadata.memory_map
    if board.qemu is None:
        raise InputError(
            f"the board {board.name} names no QEMU machine; `tvm-qwen export` gives its C project"
        )
    # Aligned, the host can map the file in huge pages, and weights stream with fewer TLB misses.
    backend = f"memory-backend-file,id=ram,size={memory_map.ram.size},align=2M,{ram_options}"
    arguments = [
        *("-machine", f"{board.qemu.machine},memory-backend=ram"),
        *("-object", f"{backend},mem-path={ram.replace(',', ',,')}"),
        *("-m", f"{memory_map.ram.size // 1024}K"),
        *("-smp", str(board.first_hart + memory_map.harts)),
        *("-bios", "none", "-kernel", image),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-nic", "none", "-display", "none"),
    ]
    if board.qemu.cpu:
        added = [f"{name}=on" for name in metadata.cpu_features if name not in board.features]
        arguments += ["-cpu", ",".join([board.qemu.cpu, *added])]
    if count_instructions:
        return [*arguments, "-accel", "tcg,thread=single", "-icount", "shift=0,sleep=off"]
    return [*arguments, "-accel", "tcg,thread=multi"]
