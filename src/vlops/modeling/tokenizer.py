"""A model's tokenizer: its text backbone's, or one made from the training text."""

import logging
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vlops.core.errors import RefusedError, UsageError
from vlops.core.preprocessing import Wording, tidy, to_tokens
from vlops.core.script import ANSWER_LEAD, BECAUSE, END

log = logging.getLogger(__name__)

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
UNKNOWN = ("[UNK]", "<unk>")
MAX_WORDS = 8000
MAX_UNKNOWN_SHARE = 0.1
TEXTS_CHECKED = 5000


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


def writers_tokenizer(folder: Path, max_tokens: int) -> Tokenizer:
    """GPT-2's, with a space before each text, so that a word has one id wherever it stands."""
    tokenizer = pretrained_tokenizer(folder, max_tokens)
    if tokenizer.token_to_id(END) is None:
        raise UsageError(f"A writer's text backbone must be a GPT-2 model, and {folder} is not.")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def learn_writers_tokenizer(texts: Iterable[str], max_tokens: int) -> Tokenizer:
    """The commonest words, and bytes to spell the rest, so that every text can be written back."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=True)
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(tidy(text)))
    words = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_WORDS]
    frame = (word for word, _ in splitter.pre_tokenize_str(f"{ANSWER_LEAD} {BECAUSE}"))
    pieces = dict.fromkeys([END, *sorted(splitter.alphabet()), *frame, *words])
    ids = {piece: number for number, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


def check_coverage(tokenizer: Tokenizer, texts: Sequence[Wording]) -> None:
    """A model that cannot read its texts would still train, and then answer without them."""
    encodings = to_tokens(tokenizer, texts[:: 1 + len(texts) // TEXTS_CHECKED])
    ids = [
        token
        for text in encodings
        for token, word in zip(text.ids, text.word_ids, strict=True)
        if word is not None
    ]
    strange = {tokenizer.token_to_id(name) for name in UNKNOWN}
    if (unknown := sum(token in strange for token in ids) / max(1, len(ids))) > MAX_UNKNOWN_SHARE:
        raise RefusedError(
            f"The tokenizer does not know {unknown:.0%} of the training text. Set text.backbone "
            "to a model of its language, such as google-bert/bert-base-multilingual-cased."
        )
    if cut := sum(bool(text.overflowing) for text in encodings):
        log.info("%.1f%% of the texts are cut at text.max_tokens", 100 * cut / len(encodings))
