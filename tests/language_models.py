"""Tiny random language models, saved as the hub's are, so that no test downloads anything."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import icl_lightning as icl

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_SIZES |= {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0, "vocab_size": 420}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**_SIZES),
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**_SIZES, intermediate_size=32),
    "llama": lambda: transformers.LlamaConfig(**_SIZES, intermediate_size=32, num_key_value_heads=2),
    "gptj": lambda: transformers.GPTJConfig(**_SIZES, rotary_dim=2),  # The package has no names for its parts.
}


def tokenizer(merges_words):
    """Some answers are one token and some several. With `merges_words`, a token may span the end of a prompt."""
    tasks = icl.FunctionTask(dims=2), icl.AlgebraTask(symbols=6, structures=["C5"]), icl.MarkovTask()
    texts = ["".join(task.as_text(inputs)) for task in tasks for inputs in task.batch("train", 0).inputs[:4]]
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not merges_words)
    settings = {"special_tokens": ["<s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    own.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=310, show_progress=False, **settings))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, bos_token="<s>")


def save(folder, kind="gpt2", merges_words=False):
    """Returns the model's name."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())
        for weight in network.parameters():  # Norms and biases too are then not what they start as.
            weight.data += 0.1 * torch.randn_like(weight)
    network.save_pretrained(folder)
    tokenizer(merges_words).save_pretrained(folder)
    return f"hf:{folder}"


class Reference:
    """The same weights through `transformers` alone, with a pass for each prompt and each answer."""

    def __init__(self, name):
        self.network = transformers.AutoModelForCausalLM.from_pretrained(name[3:], attn_implementation="eager")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])

    def tokens(self, text):
        return torch.tensor([0, *self.tokenizer(text, add_special_tokens=False).input_ids])

    @torch.no_grad()
    def chances(self, prompt, answers):
        texts = [self.tokens(prompt + answer) for answer in answers]
        logs = self.network(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)).logits.double().log_softmax(-1)
        totals = [own[range(len(text) - 1), text[1:]].sum() for own, text in zip(logs, texts, strict=True)]
        return torch.stack(totals).softmax(dim=0).float()
