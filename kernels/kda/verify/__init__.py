"""A few tokens of KDA for each sequence, some of which may be rejected, so that no state is changed."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaVerify(Protocol):
    def __call__(
        self,
        inputs: KdaInputs,
        weights: KdaWeights,
        window: Tensor,
        state: Tensor,
        runs: VerifyMetadata,
        records: Records,
    ) -> Tensor:
        """What `kda_decode` would give for each run's tokens in turn. `window` and `state` are only read.

        inputs:  the runs' rows; `qkv` has not been convolved
        records: contiguous, with room for at least these runs. Run `i` fills the start of entry `i`, and
                 may leave anything in the rest of it

        Returns [tokens, heads * dim] in the inputs' dtype, normalised and gated.
        """
