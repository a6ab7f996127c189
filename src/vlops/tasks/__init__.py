"""Each task's fields, decoding and metrics."""

from vlops.tasks.base import Task
from vlops.tasks.choice import Choice
from vlops.tasks.concepts import Concepts
from vlops.tasks.detection import Detection, OpenDetection
from vlops.tasks.explanation import Explanation
from vlops.tasks.grounding import Grounding
from vlops.tasks.pictures import TextToImage
from vlops.tasks.referring import Referring
from vlops.tasks.retrieval import Retrieval
from vlops.tasks.segmentation import Segmentation
from vlops.tasks.statements import Entailment, ImagePairs, TextAlone
from vlops.tasks.vqa import Vqa
from vlops.tasks.writing import Captioning, Translation
from vlops.tasks.zero_shot import ZeroShot

TASKS: dict[str, Task] = {
    task.name: task()
    for task in (
        *(Retrieval, ZeroShot, Vqa, Entailment, ImagePairs, Choice, TextAlone),
        *(Referring, Grounding, Segmentation, Detection, OpenDetection),
        *(Captioning, Translation, Explanation, Concepts, TextToImage),
    )
}
