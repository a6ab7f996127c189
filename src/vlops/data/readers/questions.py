"""Published sets of questions and statements. Keys are matched as `plain_name` gives them."""

from collections.abc import Iterator
from typing import Any

from vlops.core.errors import RefusedError
from vlops.data.fields import Fields
from vlops.data.paths import PhotoId
from vlops.data.readers.coco import Ids
from vlops.data.readers.source import Entry, Source, numbered


def vqa(source: Source) -> Iterator[Entry]:
    """VQA v2, from either its questions file or its annotations file."""
    questions = _vqa_half(source, "questions")
    answers = Ids("annotations", _vqa_half(source, "annotations"), "question_id")
    for place, question in numbered("question", questions):
        try:
            annotation = answers[question["question_id"]]
            if annotation["image_id"] != question["image_id"]:
                raise RefusedError("its annotation is for another image")
        except RefusedError as error:
            yield place, error
            continue
        yield (
            place,
            {
                "id": f"vqa-{question['question_id']}",
                "images": [PhotoId(question["image_id"])],
                "question": question.get("question"),
                "answers": [answer["answer"] for answer in annotation["answers"]],
                "tags": [annotation.get("answer_type")],
                "split": question.get("split"),
            },
        )


def _vqa_half(source: Source, half: str) -> list[Fields]:
    if half in source.document:
        return source.document[half]
    other = "annotations" if half == "questions" else "questions"
    # The official names are v2_OpenEnded_mscoco_X_questions.json and v2_mscoco_X_annotations.json.
    wanted = source.path.name.replace("OpenEnded_", "").replace(other, half)
    for file in source.path.parent.glob("*.json"):
        if file != source.path and file.name.replace("OpenEnded_", "") == wanted:
            return source.beside(file).document[half]
    raise RefusedError(f"its {half} should lie beside it, in {wanted}")


def gqa(entry: Fields, source: Source) -> Iterator[Fields]:
    yield {
        "id": f"gqa-{entry['id']}",
        "images": [PhotoId(entry["imageid"])],
        "question": entry["question"],
        "answers": [entry.get("answer")],
        "tags": [entry.get("types", {}).get(kind) for kind in ("structural", "semantic")],
    }


def aokvqa(entry: Fields, source: Source) -> Iterator[Fields]:
    yield {
        "id": f"aokvqa-{entry['questionid']}",
        "images": [PhotoId(entry["imageid"])],
        "question": entry["question"],
        "choices": entry["choices"],
        "right_choice": entry["correctchoiceidx"],
        "answers": entry["directanswers"],
        "explanations": entry["rationales"],
        "tags": ["difficult"] if entry["difficultdirectanswer"] else [],
        "split": entry.get("split"),
    }


def vqa_x(entry: Fields, source: Source) -> Iterator[Fields]:
    """VQA-X, and ACT-X, which has an activity in place of a question and its answers."""
    row = {"images": [PhotoId(entry["imagename"])], "explanations": entry["explanation"]}
    if "question" in entry:
        answers = [answer["answer"] for answer in entry["answers"]]
        yield row | {"id": f"vqax-{entry['id']}", "question": entry["question"], "answers": answers}
    else:
        yield row | {"id": f"actx-{entry['id']}", "label": entry["answers"]}


def snli_ve(entry: Fields, source: Source) -> Iterator[Fields]:
    """SNLI-VE, and e-SNLI-VE with its explanations. The image stands for the premise."""
    if entry["goldlabel"] == "-":
        raise RefusedError("its annotators agreed on no label")
    yield {
        # Both spellings occur in the authors' files.
        "images": [PhotoId(entry.get("flikr30kid") or entry["flickr30kid"])],
        "text": entry.get("sentence2") or entry["hypothesis"],
        "label": entry["goldlabel"],
        "explanations": [entry.get("explanation")],
    }


def nlvr2(entry: Fields, source: Source) -> Iterator[Fields]:
    pair = entry["identifier"].rpartition("-")[0]
    yield {
        "id": f"nlvr2-{entry['identifier']}",
        "images": [PhotoId(f"{pair}-img{side}.png") for side in (0, 1)],
        "text": entry["sentence"],
        "label": str(entry["label"]).lower(),
    }


def vcr(entry: Fields, source: Source) -> Iterator[Fields]:
    """Two rows: choose the answer, and then, given the right answer, choose the rationale."""
    kinds = entry["objects"]
    names = [f"{kind} {kinds[:n].count(kind) + 1}" for n, kind in enumerate(kinds)]

    def words(tokens: list[Any]) -> str:
        return " ".join(
            token if isinstance(token, str) else " and ".join(names[n] for n in token)
            for token in tokens
        )

    row = {"images": [entry["imgfn"]], "question": words(entry["question"])}
    row |= _vcr_regions(entry["metadatafn"], names, source)
    context = None
    for kind in ("answer", "rationale"):
        choices, right = (
            [words(tokens) for tokens in entry[f"{kind}choices"]],
            entry[f"{kind}label"],
        )
        labels = {"choices": choices, "right_choice": right, "context": context, "tags": [kind]}
        yield row | labels | {"id": f"vcr-{entry['annotid']}-{kind}"}
        context = choices[right]


def _vcr_regions(name: str, labels: list[str], source: Source) -> Fields:
    folder = (source.options.images or source.path.parent).resolve()
    if not (file := (folder / name).resolve()).is_relative_to(folder) or not file.is_file():
        source.notes["Records whose metadata file is not in the image folder have no boxes"] += 1
        return {}
    found = source.beside(file).document
    shapes = zip(labels, found["boxes"], found["segms"], strict=True)
    regions = [{"label": label, "box": box[:4], "mask": mask} for label, box, mask in shapes]
    return {"size": [found["width"], found["height"]], "regions": regions}
