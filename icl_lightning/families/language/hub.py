"""From `hf:NAME` to a network and its tokenizer. Only data is fetched, so that no code of a model's own can run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partialmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from icl_lightning import UsageError
from icl_lightning.families.language.blocks import ATTENTION, PARTS, register_attention

PREFIX = "hf:"
_INDEX = "model.safetensors.index.json"
_FILES = ["config.json", "model*.safetensors", _INDEX, "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json"]
_loaded: WeakValueDictionary[str, "Pretrained"] = WeakValueDictionary()


class Pretrained:
    """A network in float32, with frozen weights, and its tokenizer. Every model of one name shares it."""

    def __init__(self, name: str) -> None:
        with _plain_errors(name):
            folder = _folder(name)
        with _plain_errors(name), _quietly():
            from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

            safely = {"trust_remote_code": False, "local_files_only": True}
            _require_safetensors(name, folder)
            config = AutoConfig.from_pretrained(folder, **safely)
            register_attention()
            # A config could name an attention kernel, which would be fetched and run.
            attention = ATTENTION if config.model_type in PARTS else "eager"
            self.tokenizer = AutoTokenizer.from_pretrained(folder, **safely)
            self.network, report = AutoModelForCausalLM.from_pretrained(
                folder,
                use_safetensors=True,
                dtype=torch.float32,
                attn_implementation=attention,
                output_loading_info=True,
                **safely,
            )
        if missing := min(report["missing_keys"], default=None):  # They would be random.
            raise UsageError(f"{name} is no whole causal language model: it has no weights for {missing}.")
        if not self.tokenizer("a", add_special_tokens=False).input_ids:
            raise UsageError(f"{name} has no tokenizer. Save one beside the weights.")
        self.name, self.network = name, self.network.eval().requires_grad_(False)

    @property
    def context(self) -> int:
        """The most tokens in a text. A recurrent model has no limit."""
        return getattr(self.network.config, "max_position_embeddings", 2**31)

    def check_length(self, tokens: int) -> None:
        if tokens > self.context:
            raise UsageError(f"A prompt has {tokens:,} tokens, but {self.name} reads at most {self.context:,}.")

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def load(name: str) -> Pretrained:
    """What a pinned name stands for. It is loaded once, for as long as any model uses it."""
    return _loaded.get(name) or _loaded.setdefault(name, Pretrained(name))


def pinned(name: str) -> str:
    """The name with its commit, as `hf:NAME@COMMIT`. A folder has none."""
    if not name.startswith(PREFIX) or name.startswith(f"{PREFIX}//"):
        raise UsageError(f"A language model is named as {PREFIX}NAME or {PREFIX}FOLDER, not as '{name}'.")
    return name if _local(name).is_dir() or re.search(r"@[0-9a-f]{40}$", name) else _with_commit(name)


@cache
def _with_commit(name: str) -> str:
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    with _plain_errors(name):
        from huggingface_hub import hf_hub_download

        config = hf_hub_download(repository, "config.json", revision=revision or None)
    return f"{PREFIX}{repository}@{Path(config).parent.name}"  # The cache has a folder for each commit.


def _local(name: str) -> Path:
    return Path(name.removeprefix(PREFIX) or PREFIX).expanduser()


def _folder(name: str) -> Path:
    """The model's files. Given a name on the hub, `transformers` would have pickled weights converted there."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Shows only if something takes a while, which files in the cache do not."""

        __init__ = partialmethod(tqdm.__init__, delay=3)

    if _local(name).is_dir():
        return _local(name)
    repository, _, commit = name.removeprefix(PREFIX).partition("@")
    return Path(snapshot_download(repository, revision=commit, allow_patterns=_FILES, tqdm_class=LateBar))


def _require_safetensors(name: str, folder: Path) -> None:
    index = folder / _INDEX
    files = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ["model.safetensors"]
    if not all(file.endswith(".safetensors") and (folder / file).is_file() for file in files):
        raise UsageError(f"{name} has no weights as safetensors. Other formats can hold code, and are not loaded.")


@contextmanager
def _plain_errors(name: str) -> Iterator[None]:
    if find_spec("transformers") is None:
        raise UsageError(f"{name} needs transformers. Install it with: pip install 'icl-lightning[language]'")
    from huggingface_hub import errors

    try:
        yield
    except UsageError:
        raise
    except errors.GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on the hub, and log in with: hf auth login") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UsageError(f"{name} is neither a folder nor a model on the Hugging Face hub.") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{name} names a revision that the model does not have.") from error
    except errors.LocalEntryNotFoundError as error:
        raise UsageError(f"{name} is not in the cache, and the Hugging Face hub cannot be reached for it.") from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{name} needs code of its own, which is never run.") from error
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"{name} cannot be loaded as a causal language model: {cause}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the table of missing weights, which are refused in one line, or a bar for reading local files."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
