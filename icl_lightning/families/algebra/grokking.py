"""The data set on which a model first learns its examples by heart, and much later the rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icl_lightning import DatasetTask, check_range
from icl_lightning.families.algebra.words import numerals


class ModularAdditionTask(DatasetTask):
    """The whole table of `a + b` modulo a number, a share of which is held out (Power et al., 2022).

    Args:
        modulus: The table has so many rows and columns. The other arguments are those of `DatasetTask`.
    """

    shots = 8
    """A language model gets so many solved examples, which show it the modulus."""

    def __init__(
        self,
        *,
        modulus: int = 47,
        held_out_share: float = 0.5,
        batch_size: int = 64,
        seed: int | None = None,
        eval_seed: int = 0,
        validation_examples: int = 256,
    ) -> None:
        check_range("modulus", modulus, 2, 2048)
        pairs = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus))
        super().__init__(
            inputs=F.pad(pairs, (0, 1), value=modulus),  # The last token stands for =.
            targets=pairs.sum(dim=1) % modulus,
            held_out_share=held_out_share,
            batch_size=batch_size,
            seed=seed,
            eval_seed=eval_seed,
            validation_examples=validation_examples,
        )
        self.modulus = modulus

    def as_text(self, inputs: Tensor) -> list[str]:
        """Such as `12 + 40 =`."""
        texts = [*numerals(self.modulus), " ="]
        return [" +" * (position == 1) + texts[token] for position, token in enumerate(inputs.tolist())]

    def answer_texts(self) -> list[str]:
        return numerals(self.modulus)
