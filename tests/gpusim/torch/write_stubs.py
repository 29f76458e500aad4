"""usage: write_stubs.py TORCH_LIBRARIES STAND_IN...

Prints C that defines each function of NVIDIA's that PyTorch imports and the stand-ins lack, since
Python binds every symbol at once. Calling one is a violation. cuBLAS's products run dry instead.
"""

import re
import subprocess
import sys
from pathlib import Path

SIMULATED = re.compile(r"(__)?cuda[A-Z]|cu(?!File)[A-Z]|nccl[A-Z]|cublas[A-Z]")
PRODUCT = re.compile(r"cublas(?!Lt).*(gem[mv]|dot)", re.IGNORECASE)


def symbols(option: str, libraries: list[Path]) -> set[str]:
    command = ["nm", "-D", "--format=just-symbols", "--without-symbol-versions", option]
    names = subprocess.check_output([*command, *map(str, libraries)], text=True).split()
    return {name for name in names if SIMULATED.match(name)}


def main() -> None:
    libraries, *stand_ins = map(Path, sys.argv[1:])
    wanted = symbols("--undefined-only", sorted(libraries.glob("*.so")))
    # This library asks the runtime for the driver's functions by name.
    names = re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", (libraries / "libc10_cuda.so").read_bytes())
    wanted |= {name.decode() for name in names}
    defined = symbols("--defined-only", stand_ins)
    print("void sim_violation(const char *format, ...);")
    print("int gpusim_dry_product(const char *name, void *handle);")
    for name in sorted(wanted):
        if PRODUCT.match(name):
            print(f'int {name}(void *handle) {{ return gpusim_dry_product("{name}", handle); }}')
        elif name not in defined:
            print(f'void {name}(void) {{ sim_violation("{name} is not simulated"); }}')


if __name__ == "__main__":
    main()
