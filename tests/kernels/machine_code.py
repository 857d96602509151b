"""What a compiled kernel's PTX and SASS show."""

import re
from collections import defaultdict

from kcli.profile.resources import inspect_cubin, usage_of

_PTX = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*)\s+({[^}]*}|%\w+)(.*)", re.MULTILINE)
_VIEW = re.compile(r"(%[\w.]+) = ttg.memdesc_index (%[\w.]+)")
_SASS = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")


def summarise(kernel, *, with_costs):
    """Disassembling takes a second, so it is done only where needed."""
    ptx = kernel.asm["ptx"]
    summary = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "mma": "mma" in (ptx or kernel.asm["ttgir"]),
    }
    summary["unused_barriers"] = unused_barriers(kernel.asm["ttgir"])
    sass = _disassemble(kernel) if with_costs or _register_operands(ptx) else ""
    summary["wgmma_hazards"] = (
        constant_wgmma_operands(ptx) + unset_wgmma_operands(sass) + unset_descriptors(sass)
    )
    if with_costs:
        opcodes = [opcode.split(".")[0] for opcode, _ in _SASS.findall(sass)]
        summary |= {
            "accesses": sum(opcode in ("LDG", "LDGSTS", "STG") for opcode in opcodes),
            # When ptxas cannot keep several wgmmas in flight, it waits after each, and only logs that.
            "is_serialised": sass.count("WARPGROUP.DEPBAR") >= max(opcodes.count("HGMMA"), 16),
            "shuffles": opcodes.count("SHFL"),
            "spilled": usage_of(kernel).spill_bytes,
        }
    return summary


def _disassemble(kernel):
    """Dataflow analysis takes a third of the time, and only warp specialisation's jump table needs it."""
    has_table = "ttg.warp_specialize" in kernel.asm["ttgir"]
    return inspect_cubin(kernel, "nvdisasm", "-c", *(() if has_table else ("--no-dataflow",)))


def unused_barriers(ttgir):
    """Those that a warp-specialised kernel initialises and gives to no warp. They corrupt a tile."""
    before, _, after = ttgir.partition("ttg.warp_specialize(")
    given = set(re.findall(r"%[\w.]+", after.partition(")")[0]))
    given |= {source for view, source in re.findall(_VIEW, before) if view in given}
    barriers = re.findall(r"(%[\w.]+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", before)
    return [barrier for barrier in barriers if after and barrier not in given]


def _register_operands(ptx):
    operands = re.findall(r"wgmma\.mma_async\S* {[^}]*}, {([^}]*)}", ptx)
    return set(re.findall(r"%\w+", " ".join(operands)))


def constant_wgmma_operands(ptx):
    """The registers of a wgmma's first factor that only hold a constant. ptxas 13.3 may not set those."""
    sources = defaultdict(list)
    for opcode, targets, rest in _PTX.findall(ptx):
        for target in re.findall(r"%\w+", targets):
            sources[target].append(re.findall(r"%[\w.]+", rest) if opcode.startswith("mov") else None)

    def is_constant(register):
        (moved, *others) = sources.get(register, [None])
        return moved is not None and not others and all(map(is_constant, moved))

    return sorted(filter(is_constant, _register_operands(ptx)))


def unset_wgmma_operands(sass):
    """The registers of a wgmma's first factor that no earlier instruction writes."""
    written, unset = set(), []
    for opcode, operands in _SASS.findall(sass):
        if opcode.startswith("HGMMA") and (factor := re.match(r"\w+, R(\d+)", operands)):
            unset += [f"R{n}" for n in range(int(factor[1]), int(factor[1]) + 4) if n not in written]
        if (target := re.match(r"(?:U?P\w+, )?R(\d+)", operands)) and not opcode.startswith("ST"):
            written.update(range(int(target[1]), int(target[1]) + _registers_written(opcode)))
    return unset


def unset_descriptors(sass):
    """The uniform registers that a wgmma's descriptors come from, and that some path leaves unwritten.

    ptxas 12.8 can compute a descriptor only before a loop that may be skipped, and use it after that loop.
    """
    blocks = re.split(r"^(\.L_x_\d+):", sass, flags=re.MULTILINE)
    labels, unset = ["entry", *blocks[1::2], "end"], set()
    sound_at, waiting = {"entry": frozenset({"URZ"})}, ["entry"]

    def reach(label, sound):
        if (common := sound_at.get(label, sound) & sound) != sound_at.get(label):
            sound_at[label] = frozenset(common)
            waiting.append(label)

    while waiting:
        if (label := waiting.pop()) == "end":
            continue
        index, sound = labels.index(label), set(sound_at[label])
        for line in _SASS.finditer(blocks[2 * index]):
            opcode, operands = line.groups()
            if opcode.startswith("HGMMA"):
                first = int(re.search(r"gdesc\[UR(\d+)", operands)[1])
                start = 2 if re.match(r"\w+, R", operands) else 0
                unset |= {f"UR{first + n}" for n in range(start, 4)} - sound
            elif target := re.match(r"(?:U?P\w+, )?UR(\d+)(.*)", operands):
                written = {f"UR{int(target[1]) + n}" for n in range(_registers_written(opcode))}
                is_sound = sound.issuperset(re.findall(r"UR\d+", target[2]))
                sound = sound | written if is_sound else sound - written
            elif opcode.startswith(("BRA", "BRX", "EXIT")):
                for target in re.findall(r"\.L_x_\d+", operands):
                    reach(target, sound)
                if not re.search(r"@|P\d", line[0]) and opcode != "BRA.DIV":
                    break
        else:
            reach(labels[index + 1], sound)
    return sorted(unset)


def _registers_written(opcode):
    if opcode.startswith("HGMMA"):
        return int(opcode.split("x")[1]) // 2
    if re.search(r"\.128|\.4$|^HMMA", opcode):
        return 4
    return 2 if re.search(r"\.64|\.2$|WIDE|^CS2R", opcode) else 1
