"""What the tasks share: the rule of induction, means over a sequence, and words for their symbols."""

from functools import cache
from itertools import islice, product

import torch.nn.functional as F
from torch import Tensor

SURE = 20.0
"""The logit of a solver that is certain, beside zeros."""

# All have one length, so none starts another. After a space, each is one token for GPT-2 and for SmolLM2.
_WORDS = """
area deck text frog crew tool vest vein clay pipe dock flag herb news head cube fire code ring meat neck cord jury
mill golf jail hero club hood math shoe race year farm zone sail soap soil doll edge beef lawn road calf dish root
tree tape coin band tray wolf cake card plug rope port tune body lane mask tile note moss hill salt path hole bull
page tomb park wool tail baby iron ship bean crop pump wife hair king idea unit silk mint grid pork film weed peak
ball wood lion tide bear bank deer knot bone pill taxi cage tube lamp cave heel army pole twin joke coat suit fork
trap bell game coal yard cook horn land hall girl tent duck lamb menu yarn wave dome fish hook rain bath city cart
book bird lens yoga barn roof room corn pond robe oven rail zinc ramp sock food palm seal tour soup myth seed sink
camp foot song wine bush lung word gift bolt shop lake nail chin door dirt nose crab bike glue drum gold mail stem
acid poem rice rust hose sand boot aunt name belt worm milk lady wind navy dawn pool pine gear knee hand wing nest
leaf goat rock boat seat bulb gate chip pier team rose moon dust tank plot bowl skin vine foam chef maze desk wall
pair hawk lime fuel tire star wire hour lock meal
"""


@cache
def words(count: int) -> list[str]:
    """So many different words, each after a space. If 240 are too few, all are compounds."""
    single = _WORDS.split()
    parts = next(parts for parts in (1, 2, 3) if count <= len(single) ** parts)
    return [" " + "-".join(word) for word in islice(product(single, repeat=parts), count)]


def follows_match(symbols: Tensor) -> Tensor:
    """Booleans (example, query, key): whether the key comes right after an earlier copy of the query's symbol.

    That is where an induction head attends. In `a b c a`, the last `a` has the key `b`.
    """
    matches = (symbols.unsqueeze(2) == symbols.unsqueeze(1)).tril(-1)
    return F.pad(matches, (1, -1))


def example_means(values: Tensor, scored: Tensor) -> Tensor:
    """The mean of (example, position) for each example that has a scored position.

    The positions of a sequence are correlated, so an honest interval counts the sequence as one measurement.
    """
    counts = scored.sum(dim=-1)
    return (values.where(scored, 0).sum(dim=-1) / counts)[counts > 0]
