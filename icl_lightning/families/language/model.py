"""A causal language model as a predictor of any task that has a form as text."""

from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

import icl_lightning as icl
from icl_lightning.families.language import hub
from icl_lightning.families.language.blocks import PARTS, Blocks, parts_of, tapped
from icl_lightning.families.language.prompts import Prompts
from icl_lightning.families.language.reading import Reading, read_in_parts
from icl_lightning.families.language.text import Text
from icl_lightning.families.language.writing import Writer

MAX_SHOTS = 1024
_REPEATS = {
    "data": "RepeatedTokensTask",
    "model": "Transformer",
    "trainer": {"max_steps": 1},
    "evaluate": {"standard": {"examples": 64}},
}


@icl.Solver.register  # So a recipe can name it among its solvers.
class LanguageModel(icl.Model):
    """A pretrained language model, which reads a task as text and chooses among its answers. It is not trained.

    Until `fit` gives it a task, its inputs are its own tokens, and its outputs the logits of the next.

    Args:
        name: `hf:NAME` for a model on the Hugging Face hub, `hf:NAME@REVISION`, or `hf:FOLDER`.
        shots: Solved examples from training, before each prompt. By default 8 if a task's prompts hold no examples of
            their own, and otherwise none.
        spec: A recipe passes its task's by itself.
    """

    reads_queries = True
    rounding = 1e-4
    """What `check_no_leak` lets pass. Later text can change a pass's shape, and with it the order of its sums."""
    answer_tokens: Tensor
    """While someone looks inside: the token (example, position) at which each prediction is read."""

    def __init__(self, name: str, *, shots: int | None = None, spec: icl.Spec | None = None) -> None:
        icl.check_range("shots", shots or 0, 0, MAX_SHOTS)
        pretrained = hub.load(hub.pinned(name))
        size, context = len(pretrained.network.get_output_embeddings().weight), pretrained.context
        own = icl.Spec(inputs="tokens", input_size=size, output_size=size, loss="cross_entropy", max_length=context)
        super().__init__(spec or own)
        # The network is no submodule, so that copies of this model share it, and no run stores its weights.
        self.name, self.shots, self.pretrained = pretrained.name, shots, pretrained
        self.prompts: Prompts | None = None

    def fit(self, task: Any) -> Self:
        """Read this task's examples from now on."""
        text = Text(task)
        self.spec, self.trained_on = task.spec, task.training_fingerprints()  # The solved examples are among those.
        self.prompts = Prompts(text, self.pretrained.tokenizer, text.usual_shots if self.shots is None else self.shots)
        return self

    def for_task(self, task: icl.Task) -> Self:
        """A copy for another task. A run asks for one in each evaluation."""
        return copy(self).fit(task)

    def forward(self, batch: icl.Batch) -> Tensor:
        """Only the scored positions get an answer. Numbers are the mean over the answers."""
        network = self.pretrained.network.to(self.device)
        if self.prompts is None:
            self.pretrained.check_length(batch.inputs.shape[1])
            self.answer_tokens = torch.arange(batch.inputs.shape[1]).expand(len(batch.inputs), -1)
            return network(batch.inputs.to(self.device), use_cache=False).logits
        is_watched = any(vars(module).get("taps") for module in network.modules())
        if self.spec.answer_token is not None and not self.spec.causal:
            if is_watched:
                raise icl.UsageError("A language model writes this answer in many passes. Use the format next_token.")
            writer = copy(self)
            writer.spec = replace(self.spec, causal=True, autoregressive=True)
            return icl.predict(writer, batch)
        if not is_watched:
            return read_in_parts(self.pretrained, self.prompts, batch.to("cpu"))
        reading = Reading(self.pretrained, self.prompts, batch.to("cpu"), aligned=True)
        self.answer_tokens = reading.answer_tokens
        return reading.predictions()

    def decoder(self, loops: Tensor | None = None) -> Any:
        self.pretrained.network.to(self.device)
        return super().decoder() if self.prompts is None else Writer(self.pretrained, self.prompts)

    def training_loss(self, batch: icl.Batch, step: int) -> Tensor:
        raise icl.UsageError(f"{self.name} is scored as it is, and cannot be trained. Use: icl eval {self.name}")

    def outputs_from(self, state: Tensor, batch: icl.Batch) -> Tensor:
        """The outputs if a captured state went straight to the last norm."""
        network = self.pretrained.network
        hidden = getattr(network.base_model, PARTS[network.config.model_type].final_norm)(state)
        if self.prompts is None:
            return network.get_output_embeddings()(hidden)
        reading = Reading(self.pretrained, self.prompts, batch.to("cpu"), aligned=True)
        reading.forest.hidden = hidden
        return reading.predictions()

    # What the core asks of an adapter.

    pinned = staticmethod(hub.pinned)

    @staticmethod
    def blocks_in(model: nn.Module) -> AbstractContextManager[Blocks]:
        """While it lasts, a language model's blocks, or those of a backbone from `transformers`, can be hooked."""
        if not isinstance(model, LanguageModel):
            return tapped(model)
        if parts_of((network := model.pretrained.network).base_model) is None:
            kind, known = network.config.model_type, ", ".join(PARTS)
            raise icl.UsageError(
                f"{model.name} is a {kind}, which can be scored. Looking inside needs one of: {known}."
            )
        return tapped(network)

    @staticmethod
    def in_recipe(name: str, recipe: Any, allow: list[Any]) -> tuple[Any, list[tuple[str, Any]]]:
        """A recipe, by default of repeated tokens, and the overrides that put this model in the place of its own.

        The claims go, and so do the evaluations that only vary the recipe's model, or take it from another step.
        """
        recipe = recipe or _REPEATS
        evaluations = icl.resolve_recipe(recipe, allow=allow)["evaluate"]
        main = "standard" if "standard" in evaluations else next(iter(evaluations))
        varied = [key for key, own in evaluations.items() if key != main and (own["model"] or own["step"] is not None)]
        gone = ["model", f"evaluate.{main}.model", f"evaluate.{main}.step", *(f"evaluate.{key}" for key in varied)]
        return recipe, [*dict.fromkeys(gone).items(), (f"evaluate.{main}.model", {}), ("model", name), ("expect", [])]
