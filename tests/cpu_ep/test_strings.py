"""Operators on strings, against onnxruntime."""

import numpy as np
import pytest

import gpu_ep
from tests.cases.case import Case, Fixed, integers
from tests.support.backends import open_session
from tests.support.oracle import assert_close


def strings(*values):
    return np.array(values, object)


def ngrams(x, **options):
    pool = [1, 2, 0, 1, 2, 2, 2, 0, 1, 1, 2, 0, 0, 0, 0]
    pools = {"pool_strings": list(map(str, pool))} if x.dtype == object else {"pool_int64s": pool}
    settings = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "mode": "TF"} | options
    return Case(
        "TfIdfVectorizer", x, ngram_counts=[0, 3, 9], ngram_indexes=[7, 1, 0, 3, 2, 6, 5, 4], **pools, **settings
    )


GRID, ROW = strings(["a b", "", " é  c "], ["a,b,,c", "The", "ß"]), strings("a b", "The", "x")
TOKENIZER = {"domain": "com.microsoft", "pad_value": "#"}
WEIGHTS = [0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0]
CASES = {
    "StringConcat": Case("StringConcat", GRID, ROW),
    "StringConcat-scalars": Case("StringConcat", np.array("a", object), Fixed(np.array("é", object))),
    "StringSplit": Case("StringSplit", GRID, outputs=2),
    "StringSplit-delimiter": Case("StringSplit", strings("a,b,,c", "x", ",y"), delimiter=",", maxsplit=2, outputs=2),
    "StringSplit-empty-string": Case("StringSplit", strings("a,b", ""), delimiter=",", outputs=2),
    "StringSplit-strips-the-rest": Case("StringSplit", strings(" a  b c  ", "d "), maxsplit=1, outputs=2),
    "Trilu": Case("Trilu", GRID, expect=lambda x: strings(x[0], ["", *x[1, 1:]])),
    "StringNormalizer": Case("StringNormalizer", ROW, stopwords=["THE"], case_change_action="UPPER", locale="C"),
    "StringNormalizer-nothing-left": Case(
        "StringNormalizer", strings(["a"]), stopwords=["a"], is_case_sensitive=1, known=2
    ),
    "TfIdfVectorizer": ngrams(integers(0, 4, 5, 40)),
    "TfIdfVectorizer-IDF": ngrams(integers(0, 4, 9), mode="IDF", weights=WEIGHTS, max_gram_length=2),
    "TfIdfVectorizer-strings": ngrams(
        integers(0, 4, 2, 30).astype(str).astype(object), mode="TFIDF", weights=WEIGHTS, min_gram_length=2
    ),
    "Tokenizer-words": Case("Tokenizer", GRID, tokenexp=r"\b\w+\b", mark=0, mincharnum=1, **TOKENIZER),
    "Tokenizer-separators": Case("Tokenizer", GRID, separators=[" ", ",b"], mark=1, mincharnum=2, **TOKENIZER),
    "Tokenizer-nothing-to-mark": Case("Tokenizer", GRID, tokenexp="z+", mark=1, mincharnum=1, **TOKENIZER),
    "Tokenizer-characters": Case("Tokenizer", GRID, separators=[""], mark=0, mincharnum=1, **TOKENIZER),
    "Equal": Case("Equal", GRID, ROW),
    "Where": Case("Where", np.array([True, False, True]), GRID, Fixed(np.array("é", object))),
    "Concat": Case("Concat", GRID, Fixed(ROW[None]), axis=0),
    "Expand": Case("Expand", ROW, [2, 1]),
    "Tile": Case("Tile", GRID, [2, 1]),
    "Slice": Case("Slice", GRID, [1], [3], [1]),
    "Split": Case("Split", GRID, [1, 2], axis=1, outputs=2),
    "Transpose": Case("Transpose", GRID),
    "Gather-scalar": Case("Gather", ROW, 1),
    "GatherElements": Case("GatherElements", GRID, integers(0, 2, 1, 3)),
    "GatherND": Case("GatherND", GRID, [1, 2]),
}
TEXTS = strings("", "abc", "ABC", "aBc", "é", "É", "٣", "12", "a.c", "a\n", "a b", "x{,2}", "[", "]", "a|b", "-", "ab")
PATTERNS = [
    r"\w+", r"\d*", r"[^\W\d]+", r"\S\s\S", r"\pL+", r"\p{Lu}", r"[\P{L}a]+", r"[[:alpha:][:digit:]]+", r"[[:^alpha:]]",
    r"(?i)é|abc", r"a(?i)bc|É", r"(a(?i:b))c", r"\Qa.c\E", r"a$\n?", r"a\z", r"\x{e9}", r"x{,2}", r"[]|[]", r"(?s)a.",
    r"(?P<name>a)\b.*", r"[a\-]+", r"[^]]", r"\B",
]  # fmt: skip
CASES |= {f"RegexFullMatch-{pattern}": Case("RegexFullMatch", TEXTS, pattern=pattern) for pattern in PATTERNS}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_onnxruntime(case):
    model, feeds = case.build()
    assert_close(open_session(model, "cpu").run(None, feeds), case.expected())


@pytest.mark.parametrize("pattern", ["(a", r"\p{Greek}"])
def test_a_pattern_that_cannot_be_served_is_refused_at_load(pattern):
    with pytest.raises(gpu_ep.InvalidGraph, match="RegexFullMatch"):
        open_session(Case("RegexFullMatch", ROW, pattern=pattern).build()[0], "cpu")
