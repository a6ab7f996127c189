"""From a row's named fields to a record."""

import string
from typing import Any

from vlops.core.errors import RefusedError
from vlops.core.records import SPLITS, Record, Split
from vlops.data.values import is_empty, to_numbers, to_option, to_text, to_texts

Fields = dict[str, Any]

SPLIT_NAMES: dict[str, Split | None] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(("training", "restval"), "train"),
    **dict.fromkeys(("valid", "validation", "dev"), "val"),
    **dict.fromkeys(("testing", "testdev"), "test"),
    "auto": None,
}


class ProbablyFromOne(RefusedError):
    """A right choice that exists only if positions count from 1."""


def to_record(fields: Fields, images: tuple[str, ...]) -> Record:
    """A record without its regions, whose id is empty unless the file gives one."""
    get = fields.get
    caption, question, text = (
        to_text(get("caption")),
        to_text(get("question")),
        to_text(get("text")),
    )
    label, translation = to_text(get("label")), to_text(get("translation"))
    answers, choices, right_choice = to_texts(get("answers")), to_texts(get("choices")), None
    if choices:
        right_choice = _right_choice(fields, answers)
        answers = answers if not is_empty(get("right_choice")) else ()
    elif answers and not is_empty(get("right_choice")):
        raise RefusedError("it has a right_choice but no choices: see --columns")
    if images and not (caption or question or label or translation):
        caption, text = text, None
    record = Record(
        id=to_text(get("id")) or "",
        images=images,
        caption=caption,
        question=question,
        answers=answers,
        tags=to_texts(get("tags")),
        split=to_option(get("split"), "the split", SPLIT_NAMES),
        group=to_text(get("group")),
        choices=choices,
        right_choice=right_choice,
        text=text,
        context=to_text(get("context")),
        label=label,
        translation=translation,
        explanations=to_texts(get("explanations")),
    )
    if problem := _problem(record, fields):
        raise RefusedError(problem)
    return record


def _problem(record: Record, fields: Fields) -> str | None:
    has_regions = fields.get("regions") is not None
    if not record.images and (record.caption or record.answers or not record.wording):
        return "no image is named"
    if has_regions and len(record.images) != 1:
        return "regions need exactly one image"
    if record.question and not (record.answers or record.choices or record.label):
        return "the question has no answer"
    if record.answers and not record.question:
        return "the answer has no question"
    if record.choices and not record.wording and "question" in fields:
        return "the choices have no question"
    if record.translation and not record.wording:
        return "the translation has no text"
    if not (record.wording or record.label or record.choices or has_regions):
        return "no caption, question, label or regions: if a column has another name, see --columns"
    # An empty cell must not turn a labelled example into one of another task.
    unlabelled = not (record.label or record.translation or record.question or has_regions)
    if unlabelled and to_text(fields.get("text")) and {"label", "translation"} & fields.keys():
        return "the text has no label or translation"
    return None


def _right_choice(fields: Fields, answers: tuple[str, ...]) -> int:
    """The right one's position among the choices that are not empty."""
    choices = [to_text(choice) or "" for choice in fields["choices"]]
    position = _stated_position(fields, choices, answers)
    if not choices[position] or len(choices) - choices.count("") < 2:
        raise RefusedError("needs a right choice and another that are not empty")
    return position - choices[:position].count("")


def _stated_position(fields: Fields, choices: list[str], answers: tuple[str, ...]) -> int:
    letters = list(string.ascii_lowercase[: len(choices)])
    if (stated := to_text(fields.get("right_choice"))) and stated.lower() not in letters:
        [position] = to_numbers(stated, "right_choice", 1)
        last = max(number for number, choice in enumerate(choices) if choice)
        if position == last + 1:
            raise ProbablyFromOne(
                f"right_choice counts from 0 to {last}, not {stated}: if the file counts from 1, "
                "subtract 1 or use letters"
            )
        if position not in range(len(choices)):
            raise RefusedError(f"right_choice counts from 0 to {len(choices) - 1}, not {stated}")
        return int(position)
    if stated:
        return letters.index(stated.lower())
    if len(answers) != 1:
        raise RefusedError("no right choice: if it is always the first, add --set right_choice=0")
    if answers[0] in choices:
        return choices.index(answers[0])
    for options in ([choice.casefold() for choice in choices], letters):
        if answers[0].casefold() in options:
            return options.index(answers[0].casefold())
    raise RefusedError(f"the answer {answers[0]!r} is not a choice; a position is `right_choice`")
