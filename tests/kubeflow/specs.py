"""Kubeflow's API description and the CRDs, which are other projects' files and are not kept here.

$VLOPS_SPECS names a .tar.gz with specs/kfp-api-v2beta1.swagger.json and specs/crds/*.yaml.
"""

import os
import tarfile


def read_spec(name):
    if archive := os.environ.get("VLOPS_SPECS"):
        with tarfile.open(archive) as files:
            return files.extractfile(f"specs/{name}").read()
    return None
