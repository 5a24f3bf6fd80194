"""From logits to answers, and from answers to exact match and F1."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from megatrain.workloads.squad.features import Features
from megatrain.workloads.squad.questions import Question, Questions

_CANDIDATES = 20
_LONGEST_ANSWER = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def best_span(logits: np.ndarray, context: int) -> tuple[float, int, int]:
    """The score, first and last position of the best answer in a window; -inf if it has none.

    `logits` is [tokens, 2]. The context runs from position `context` to the closing `[SEP]`.
    """
    firsts, lasts = np.argsort(-logits, axis=0, kind="stable")[:_CANDIDATES].T
    first, last = firsts[:, None], lasts[None, :]
    allowed = (context <= first) & (first <= last) & (last < len(logits) - 1)
    allowed &= last - first < _LONGEST_ANSWER
    scores = np.where(allowed, logits[first, 0] + logits[last, 1], -math.inf)
    row, column = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores[row, column]), int(firsts[row]), int(lasts[column])


def predictions(
    questions: Questions, features: Features, logits: Sequence[np.ndarray]
) -> dict[str, str]:
    """The answer to each question, by its id, given the logits of the first windows."""
    best: dict[int, tuple[float, str]] = defaultdict(lambda: (-math.inf, ""))
    no_answer: dict[int, float] = defaultdict(lambda: math.inf)
    for index, scores in enumerate(logits):
        window = features.window(index)
        number = window.question
        no_answer[number] = min(no_answer[number], float(scores[0].sum()))
        score, first, last = best_span(scores, window.context)
        if score > best[number][0]:
            characters = features.characters(window)
            context = questions.items[number].context
            best[number] = score, context[characters[first, 0] : characters[last, 1]]
    return {
        questions.items[number].id: ""
        if questions.abstains and score <= no_answer[number]
        else text
        for number, (score, text) in best.items()
    }


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted or not gold:
        return float(predicted == gold)
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))


def scores(questions: Sequence[Question], answers: Mapping[str, str]) -> dict[str, float]:
    """Percentages over all `questions`; one with no prediction scores 0."""
    exact = f1 = 0.0
    for question in questions:
        if question.id in answers:
            predicted = _words(answers[question.id])
            golds = [words for words in map(_words, question.answers) if words] or [[]]
            exact += predicted in golds
            f1 += max(_f1(predicted, gold) for gold in golds)
    return {"exact_match": 100 * exact / len(questions), "f1": 100 * f1 / len(questions)}
