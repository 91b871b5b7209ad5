"""A causal language model as a predictor of any task that has a form as text."""

from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

import icl_lightning as icl
from icl_lightning.families.language import hub
from icl_lightning.families.language.blocks import PARTS, Blocks, parts_of, tapped
from icl_lightning.families.language.prompts import Prompts, Questions
from icl_lightning.families.language.text import Text, asked_length
from icl_lightning.families.language.trees import Forest
from icl_lightning.families.language.writing import Writer

MAX_SHOTS = 1024
_TOKENS_AT_ONCE = 2048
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
    answer_tokens: Tensor
    """While someone looks inside: the token (example, position) at which each prediction is read."""

    def __init__(self, name: str, *, shots: int | None = None, spec: icl.Spec | None = None) -> None:
        icl.check_range("shots", shots or 0, 0, MAX_SHOTS)
        pretrained = hub.load(hub.pinned(name))
        size = len(pretrained.network.get_output_embeddings().weight)
        context = getattr(pretrained.network.config, "max_position_embeddings", 2**20)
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
            self.answer_tokens = torch.arange(batch.inputs.shape[1]).expand(len(batch.inputs), -1)
            return network(batch.inputs.to(self.device), use_cache=False).logits
        is_watched = any(vars(module).get("taps") for module in network.modules())
        if self.spec.answer_token is not None and not self.spec.causal:
            if is_watched:
                raise icl.UsageError("A language model writes this answer in many passes. Use the format next_token.")
            writer = copy(self)
            writer.spec = replace(self.spec, causal=True, autoregressive=True)
            return icl.predict(writer, batch)
        return self._answer(batch.to("cpu"), aligned=True) if is_watched else self._answer_in_parts(batch.to("cpu"))

    def _answer_in_parts(self, batch: icl.Batch) -> Tensor:
        """Examples of like length go together, so that little is padding."""
        if not batch.scored.any():
            return self._answer(batch)
        order = (batch.scored * torch.arange(1, 1 + batch.scored.shape[1])).amax(dim=1).argsort(stable=True)
        trial, longest = Forest(self.pretrained, 1), batch.select(order[-1:])
        self._ask(trial, longest)
        at_once = 1 + _TOKENS_AT_ONCE // (1 + len(trial.trees[0]))
        parts = tqdm(order.split(at_once), self.name, delay=3, mininterval=1, leave=False)
        return torch.cat([self._answer(batch.select(part)) for part in parts])[order.argsort()]

    def _texts(self, inputs: Tensor, scored: Tensor) -> list[str]:
        """An example's prompt for each position, up to the last that is scored."""
        assert self.prompts is not None
        inputs = inputs[: asked_length(scored)]
        return list(accumulate(self.prompts.text.pieces(inputs), initial=self.prompts.opening(inputs)))[1:]

    def _answer(self, batch: icl.Batch, aligned: bool = False, hidden: Tensor | None = None) -> Tensor:
        """One pass, with a tree for each example. `hidden` takes the place of the network's last hidden state."""
        forest = Forest(self.pretrained, len(batch.inputs))
        outputs = torch.zeros(*batch.scored.shape, self.spec.output_size, device=self.device)
        if hidden is not None:
            forest.hidden = hidden
        if batch.scored.any():
            outputs[batch.scored] = self._predictions(self._ask(forest, batch, aligned).logits())
        return outputs

    def _ask(self, forest: Forest, batch: icl.Batch, aligned: bool = False) -> Questions:
        """Add a question for each scored position."""
        assert self.prompts is not None
        texts = [self._texts(*example) for example in zip(batch.inputs, batch.scored, strict=True)]
        if aligned:
            self.answer_tokens = self._align(forest, texts, batch.scored.shape[1])
        places = batch.scored.nonzero().tolist()
        asked = self.prompts.ask(forest, [(row, self._prompt(batch, row, at, texts[row])) for row, at in places])
        if aligned:
            self.answer_tokens[batch.scored] = torch.tensor(asked.forks)
        return asked

    def _align(self, forest: Forest, texts: list[list[str]], positions: int) -> Tensor:
        """Add the whole texts first, so that all end at one token. Returns each position's last token."""
        assert self.prompts is not None
        tokens = [self.prompts.tokens(prompts) for prompts in texts]
        longest, ends = max(len(prompts[-1]) for prompts in tokens), []
        for tree, prompts in zip(forest.trees, tokens, strict=True):
            tree.pad(padding := longest - len(prompts[-1]))
            tree.add(prompts[-1])
            ends.append([padding + len(prompt) for prompt in prompts] + [longest] * (positions - len(prompts)))
        return torch.tensor(ends).clamp(1, longest) - 1

    def _prompt(self, batch: icl.Batch, row: int, position: int, texts: list[str]) -> str:
        if batch.queries is None:
            return texts[position]
        inputs = torch.cat([batch.inputs[row, :position], batch.queries[row, position, None]])
        return self._texts(inputs, torch.ones(len(inputs)))[-1]

    def _predictions(self, logits: Tensor) -> Tensor:
        assert self.prompts is not None
        values = self.prompts.text.values
        return logits if values is None else logits.softmax(dim=1) @ values.to(logits)[:, None]

    def decoder(self, loops: Tensor | None = None) -> Any:
        return super().decoder() if self.prompts is None else Writer(self.pretrained, self.prompts)

    def training_loss(self, batch: icl.Batch, step: int) -> Tensor:
        raise icl.UsageError(f"{self.name} is scored as it is, and cannot be trained. Use: icl eval {self.name}")

    def outputs_from(self, state: Tensor, batch: icl.Batch) -> Tensor:
        """The outputs if a captured state went straight to the last norm."""
        network = self.pretrained.network
        hidden = getattr(network.base_model, PARTS[network.config.model_type].final_norm)(state)
        if self.prompts is None:
            return network.get_output_embeddings()(hidden)
        return self._answer(batch.to("cpu"), aligned=True, hidden=hidden)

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
