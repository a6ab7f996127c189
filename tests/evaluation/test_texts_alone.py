import pytest

from vlops.core.errors import RefusedError
from vlops.data.importing import add_dataset
from vlops.evaluation.versions import refuse_overlap


def test_pairs_may_share_a_sentence_but_no_test_pair_may_have_been_trained_on(project, tmp_path):
    for splits in (("train", "test"), ("test", "train")):
        rows = (f"It is outside.,{n} dogs run.,yes,{split}\n" for n, split in enumerate(splits))
        (tmp_path / "pairs.csv").write_text("text,context,label,split\n" + "".join(rows))
        newest = add_dataset(project, "s", tmp_path / "pairs.csv", replace=True).dataset
    refuse_overlap(project, [newest], "test", ["s@2"], "m")
    with pytest.raises(RefusedError, match="1 of the test texts are in the train split of s@1"):
        refuse_overlap(project, [newest], "test", ["s@1"], "m")
