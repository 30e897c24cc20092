"""This module lists the known faults of Triton's releases, and the launch settings that keep our kernels clear of them.

It needs neither torch nor Triton. `tuning.launch_config` applies it last, so no tuning file or search gets past it.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kimi_launch.kernels.registry.candidate import BLACKWELL, HOPPER, Capability
from kimi_launch.kernels.registry.tuning_file import Config, TuningKey


class Compiler(NamedTuple):
    """A compiler is one version of Triton, compiling for one kind of GPU."""

    triton: str  # its version
    capability: Capability  # of the GPU that it compiles for

    @property
    def release(self) -> tuple[int, ...]:
        """Returns the major and minor numbers, of a version such as 3.7.1 or 3.8.0+git1a2b3c."""
        return tuple(map(int, re.findall(r"\d+", self.triton)[:2]))


@dataclass(frozen=True)
class CompilerFault:
    """A fault is a way in which some compilers get one of our kernels wrong, with the settings that avoid it."""

    kernel: str  # as `CHOICES` names it
    capabilities: frozenset[Capability]
    fixed_in: tuple[int, int]  # the first release of Triton without it
    avoided_by: Config  # these settings replace those that were asked for

    def affects(self, compiler: Compiler) -> bool:
        return compiler.capability in self.capabilities and compiler.release < self.fixed_in


FAULTS = (
    # ptxas 12.8 and 12.9 reuse the registers of a wgmma's left operand while it may still read them, unless the loop
    # waits for each product (triton-lang/triton#9433 and #11781).
    CompilerFault("fp8_linear", HOPPER, fixed_in=(3, 9), avoided_by={"overlap": 0}),
    CompilerFault("experts", HOPPER, fixed_in=(3, 9), avoided_by={"overlap": 0}),
    # In a pipelined loop, Triton 3.6 leaves out that wait (triton-lang/triton#8997).
    CompilerFault("fp8_linear", HOPPER, fixed_in=(3, 7), avoided_by={"stages": 1}),
    CompilerFault("experts", HOPPER, fixed_in=(3, 7), avoided_by={"stages": 1}),
    # A loop that carries a state through tcgen05 products is reported to race with 4 or 8 warps (triton-lang/triton
    # #9871 and #10590). Two warps multiply with mma.sync, and are short of registers for a wider or deeper loop.
    # The state is an operand of the next product here. Attention's loops only accumulate, and are left as they are.
    CompilerFault("kda_recurrence", BLACKWELL, fixed_in=(3, 8), avoided_by={"warps": 2, "values": 16, "stages": 1}),
)


def avoid_faults(key: TuningKey, config: Config, compiler: Compiler) -> Config:
    """Returns `config`, changed where this compiler would get it wrong."""
    if key.shape[-1] == 4:  # FP32 is multiplied without tensor cores, which all of these faults need
        return config
    for fault in FAULTS:
        if fault.kernel == key.kernel and fault.affects(compiler):
            config = {**config, **fault.avoided_by}
    return config
