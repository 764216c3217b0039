"""Whether texts are in English, which the default encoders need."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

_N_SAMPLED, _N_CHARACTERS = 100, 300
_SURE_ENOUGH, _MANY = 0.25, 0.25
_PLAINLY_ENGLISH = re.compile(r"\b(the|and|you|my|what|how|this|that|with|it)\b", re.IGNORECASE)


def are_not_english(texts: Sequence[str]) -> bool:
    """Tell whether a quarter or more of the texts are in other languages."""
    sample = [text[:_N_CHARACTERS] for text in texts[:: max(1, len(texts) // _N_SAMPLED)]]
    enough = max(1, _MANY * len(sample))
    # Loading the identifier takes half a second, which English texts can do without.
    unclear = [text for text in sample if not _PLAINLY_ENGLISH.search(text)]
    if len(unclear) < enough:
        return False
    found = map(_identifier().classify, unclear)
    return sum(language != "en" and sure > _SURE_ENOUGH for language, sure in found) >= enough


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    try:
        return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    except OSError as error:  # It is unpacked into a temporary file.
        raise OSError(
            f"Cannot tell the texts' language: {error}. Make room in the temporary folder, or name "
            "the model."
        ) from error
