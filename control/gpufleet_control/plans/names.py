"""Names for runs and fleets that were given none."""

import random
from collections.abc import Callable
from itertools import count

_QUALITIES = ("amber", "bold", "brisk", "calm", "deft", "eager", "keen", "lucid", "nimble", "quiet", "swift")
_BIRDS = ("avocet", "crane", "curlew", "egret", "finch", "heron", "ibis", "lark", "merlin", "tern", "wren")


def unused_name(is_taken: Callable[[str], bool]) -> str:
    stem = f"{random.choice(_QUALITIES)}-{random.choice(_BIRDS)}"
    return next(name for number in count(1) if not is_taken(name := f"{stem}-{number}"))
