"""The Triton model that hands each batch to serving_peer.py, which needs a newer Python."""

import base64
import json
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        command = json.loads(Path(__file__).with_name("command.json").read_text())
        self.peer = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        self.ask([])

    def execute(self, batch):
        results = self.ask([one.inputs()[0].as_numpy().ravel() for one in batch])
        arrays = (np.array([[json.dumps(one)]], object) for one in results)
        return [pb.InferenceResponse([pb.Tensor("result", array)]) for array in arrays]

    def ask(self, batch):
        encoded = [[base64.b64encode(part).decode() for part in parts] for parts in batch]
        print(json.dumps(encoded), file=self.peer.stdin, flush=True)
        return json.loads(self.peer.stdout.readline())
