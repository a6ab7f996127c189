import shutil
import subprocess
import sys

import pytest
from release.bundles import MODEL, register
from release.traffic import answering

from vlops.core.errors import RefusedError, UsageError, VlopsError
from vlops.ledger.chain import Ledger
from vlops.release.embedded import running_triton
from vlops.release.gate import run_gate
from vlops.release.promotion import promote
from vlops.release.rollback import resume, rollback

# Runs the command, then prints which slow libraries it imported.
ROLL_BACK = f"""
import atexit, sys
from vlops.cli.main import main
slow = {{"torch", "dvc", "kfp", "onnxruntime", "pyarrow"}}
atexit.register(lambda: print(slow & set(sys.modules)))
sys.argv[1:] = ["rollback", "{MODEL}"]
main()
"""


def test_rollbacks(shop):
    refs = [register(shop) for _ in range(4)]
    with pytest.raises(UsageError, match="No version"):
        rollback(shop, MODEL)
    run_gate(shop, refs[3])
    with running_triton(shop, free_ports=True):
        with pytest.raises(VlopsError, match="was undone"):
            promote(shop, register(shop, fault="load"), waiver="a drill")
        promote(shop, refs[0], waiver="a drill")
        with pytest.raises(RefusedError, match="nothing to go back to"):
            rollback(shop, MODEL)
        for ref in refs[1:]:
            promote(shop, ref, waiver="a drill")
        assert Ledger.of(shop).entries("release")[-1].body["waiver"] == "a drill"

        # It needs neither the remote nor the local store.
        shutil.rmtree(shop.state / "remote")
        stored = shop.store.folder.rename(shop.state / "elsewhere")
        done = subprocess.run([sys.executable, "-c", ROLL_BACK], cwd=shop.root, capture_output=True)
        assert done.stdout.endswith(b"set()\n") and done.returncode == 0, done
        stored.rename(shop.store.folder)
        assert answering(shop) == [refs[2]]

        again = rollback(shop, MODEL)
        assert again.before == again.after
        assert again.after.paused and again.after.barred == [4]
        with pytest.raises(RefusedError, match="was withdrawn"):
            promote(shop, refs[3])
        with pytest.raises(RefusedError, match="these are: 1, 2"):
            rollback(shop, MODEL, to=4)
        assert not resume(shop, MODEL).after.paused
        assert rollback(shop, MODEL).after.live == 2
        assert rollback(shop, MODEL, to=1).after.barred == [4, 3, 2]

    # A folder that no release put there is not served, though it has the highest number.
    models = shop.state / "environments/local/models"
    shutil.copytree(models / f"{MODEL}.v2", models / f"{MODEL}.v9")
    shutil.copytree(models / MODEL / "0", models / MODEL / "9")
    with running_triton(shop, free_ports=True):
        assert answering(shop) == [refs[0]]
