"""The `kda_verify` operator is KDA's part in verifying the drafts of speculative decoding."""

from typing import Protocol

from torch import Tensor

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights


class KdaVerify(Protocol):
    """This operator computes a few tokens of KDA for each sequence. Some may be rejected, so it changes no state."""

    def __call__(
        self,
        inputs: KdaInputs,
        weights: KdaWeights,
        window: Tensor,
        state: Tensor,
        runs: VerifyMetadata,
        records: Records,
    ) -> Tensor:
        """Computes what `kda_decode` would for each run's tokens in turn. `window` and `state` are only read.

        inputs:  the runs' rows; `qkv` has not been convolved
        records: contiguous, with an entry for each of the runs' slots. A run fills the start of its own, and may
                 leave anything in the rest of it

        Returns [tokens, heads * dim] in the inputs' dtype, normalised and gated.
        """
