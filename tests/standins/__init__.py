"""Stand-ins for NVIDIA's libraries and for a torch that has a GPU.

They read the machine from a text file of `device key value` lines, anew on each call.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
SYSTEM = -1


def uuid(index, kind="GPU"):
    return f"{kind}-{0xA0 + index:02x}000000-1111-2222-3333-444444444444"


def card(index, **facts):
    return {"uuid": uuid(index), "name": "NVIDIA L40S", "major": 8, "memory_mib": 46068, **facts}


@dataclass
class StandIns:
    folder: Path

    def install(self, project, cards, others=None, **system):
        """Give the project's runs these cards. `others` are MIG instances, by their handle."""
        devices = {SYSTEM: {"count": len(cards), **system}, **dict(enumerate(cards))}
        lines = [
            f"{index} {key} {value}\n"
            for index, facts in {**devices, **(others or {})}.items()
            for key, value in facts.items()
        ]
        machine = project.path.with_name(f"{project.path.name}-machine.txt")
        machine.write_text("".join(lines))
        del project.env["CUDA_VISIBLE_DEVICES"]
        project.env.update(
            STANDIN_MACHINE=str(machine),
            LD_LIBRARY_PATH=str(self.folder),
            PYTHONPATH=str(HERE / "site"),
        )
        return project


def build(folder):
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *flags, "-o", folder / library, HERE / source], check=True)
    return StandIns(folder)
