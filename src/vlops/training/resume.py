"""Snapshots of an unfinished phase, from which it goes on as if it had never stopped."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vlops.core.store import Store
from vlops.training.ranks import from_first, rank

Curve = list[dict[str, float]]


class Snapshots:
    def __init__(
        self, store: Store, run: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        """`run` is a digest of all that decides the result, so other work never resumes this."""
        self._store, self._prefix = store, f"resume/{run}"
        self._model, self._optimizer = model, optimizer

    def save(self, step: int, curve: Curve) -> None:
        tensors = {f"model/{name}": value for name, value in self._model.state_dict().items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        older = self._store.names(self._prefix)
        with self._store.writing(f"{self._prefix}/{step:012}") as draft:
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, draft, {"curve": json.dumps(curve)})
        for name in older:
            self._store.remove(f"{self._prefix}/{name}")

    def restore(self) -> tuple[int, Curve]:
        """Load the newest snapshot, if there is one. Returns the steps done and their curve."""
        if not (step := from_first(0 if rank() else self._newest())):
            return 0, []
        groups: dict[str, dict[str, torch.Tensor]] = {}
        with safe_open(self._store.fetch(f"{self._prefix}/{step:012}"), "pt") as file:
            curve = json.loads(file.metadata()["curve"])
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key)
        self._model.load_state_dict(groups.pop("model"))
        state = {int(index): tensors for index, tensors in groups.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        return step, curve

    def _newest(self) -> int:
        """The step of the newest snapshot, which other machines must be able to fetch."""
        if not (names := self._store.names(self._prefix)):
            return 0
        if not self._store.is_uploaded(
            key := f"{self._prefix}/{names[-1]}", self._store.fetch(key)
        ):
            self._store.upload(key)
        return int(names[-1])
