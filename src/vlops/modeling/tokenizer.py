"""A model's tokenizer: its text backbone's, or one made from the training text."""

import string
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MAX_WORDS = 8000


def pretrained_tokenizer(folder: Path, max_tokens: int) -> Tokenizer:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


def learn_tokenizer(texts: Iterable[str], max_tokens: int) -> Tokenizer:
    """The commonest words, and letters to spell the rest. The library's trainer is not seeded."""
    normalizer = normalizers.BertNormalizer(strip_accents=False)
    splitter = pre_tokenizers.BertPreTokenizer()
    counts = Counter(
        word
        for text in texts
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    letters = sorted(
        {*"".join(counts), *string.ascii_lowercase, *string.digits, *string.punctuation}
    )
    words = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_WORDS]
    pieces = dict.fromkeys([*SPECIAL_TOKENS, *letters, *(f"##{one}" for one in letters), *words])
    ids = {piece: number for number, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"])
    )
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.enable_truncation(max_tokens)
    return tokenizer
