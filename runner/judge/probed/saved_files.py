"""Compares the tensors that a command saved with its own final weights, and with those that the baseline saved."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.formatting import count
from runner.judge.findings import WORST_TENSORS, Subject, first_few_names
from runner.judge.probed import records
from runner.judge.verdict import Finding
from runner.protocol.templates import OUTPUT_FOLDER
from runner.store.attempt import Attempt

Tensor = Mapping[str, Any]  # as worker/saved/folders.py describes it
_NOT_IN_A_SAVED_NAME = re.compile(r"\b(default|base_layer|original_module|modules_to_save)\.|^base_model\.model\.")


@dataclass(frozen=True)
class SavedFiles:
    """What one run of a command saved, beside what its probes saw of the model."""

    attempt: Attempt

    @property
    def folders(self) -> Mapping[str, Mapping[str, Any]]:
        """By name, in the order in which they were written: the `tensors` of each, and its `unreadable` files."""
        return self.attempt.facts.get("saved", {})  # type: ignore[no-any-return]

    def final_checksums(self) -> dict[int, str]:
        """By checksum, the trained parameter whose final value has it in some precision."""
        final = self.attempt.measured.facts["final_weights"]
        return {checksum: name for name, checksums in final.items() for checksum in checksums}

    def weights_in(self, folder: str) -> dict[str, Tensor]:
        """The tensors that are parameters of the model, by their value or their name. Buffers come and go."""
        final = self.final_checksums()
        names = {_plain(name) for name in self.attempt.measured.traces["weights"].tensors}
        return {
            name: tensor
            for name, tensor in self.folders[folder]["tensors"].items()
            if all(tensor["shape"]) and (tensor["checksum"] in final or not names.isdisjoint(_endings(_plain(name))))
        }

    def not_final(self, folder: str) -> list[str]:
        """The tensors there that are named as trained parameters, and do not have the final value of any."""
        final = self.final_checksums()
        trained = {_plain(name) for name in self.attempt.measured.facts["final_weights"]}
        return [
            name
            for name, tensor in self.weights_in(folder).items()
            if tensor["checksum"] not in final and not trained.isdisjoint(_endings(_plain(name)))
        ]

    def holds_the_final_weights(self, folder: str) -> bool:
        """Whether it has any, and nothing else under their names."""
        final = self.final_checksums()
        has_some = any(tensor["checksum"] in final for tensor in self.folders[folder]["tensors"].values())
        return has_some and not self.not_final(folder)


def compare(subject: Subject, baseline: Attempt, allowed_distance: float, has_another_config: bool) -> list[Finding]:
    """One finding for each folder of the baseline's that the candidate has not saved as well.

    Weights that are not the final ones, such as an earlier checkpoint's, may be `allowed_distance` from the baseline's.
    With another config, the layout of a ZeRO checkpoint changes by design.
    """
    new = SavedFiles(subject.attempt)
    old = SavedFiles(baseline)
    step = records.last_step(subject.attempt.measured)
    found = []
    for old_folder, new_folder in _pairs(old, new):
        if has_another_config and "global_step" in old_folder:
            continue
        if new_folder is None:
            tensors = list(old.weights_in(old_folder))
            summary = f"It saves no weights in {old_folder}, where the baseline saves {count(len(tensors), 'tensor')}."
        else:
            faults = _faults(old, old_folder, new, new_folder, allowed_distance)
            if not faults:
                continue
            fault, tensors = next(iter(faults.items()))
            share = f"{len(tensors)} of {count(len(old.weights_in(old_folder)), 'tensor')}"
            summary = f"What it saves in {new_folder} is wrong in {share} ({first_few_names(tensors)}): {fault}."
            for file, why in list(new.folders[new_folder]["unreadable"].items())[:1]:
                summary += f" {file} cannot be read ({why})."
        found.append(subject.finding("export", "saved_files", step, summary, tensors=tensors[:WORST_TENSORS]))
    return found


def notes(attempt: Attempt) -> Iterator[str]:
    """What the saved files were checked against, and what they lack on their own."""
    saved = SavedFiles(attempt)
    if not any(folder["tensors"] or folder["unreadable"] for folder in saved.folders.values()):
        yield "The job saved no weights, so saving was not checked."
    elif not any(map(saved.holds_the_final_weights, saved.folders)):
        yield "No saved file holds the final trained weights as they were in the model. Check that this is meant."
    for name, folder in saved.folders.items():
        for file, why in folder["unreadable"].items():
            yield f"{name}/{file} was not checked, since it cannot be read ({why})."


def _pairs(old: SavedFiles, new: SavedFiles) -> list[tuple[str, str | None]]:
    """Folders of the same name go together, and the rest in order, since a name may hold the date."""
    unpaired = [name for name in new.folders if name not in old.folders]
    pairs: list[tuple[str, str | None]] = []
    for name in old.folders:
        partner = name if name in new.folders else next(iter(unpaired), None)
        unpaired = [other for other in unpaired if other != partner]
        # Elsewhere, the job may have filled a cache which its later runs find ready.
        is_a_result = partner or name.startswith(OUTPUT_FOLDER) or old.holds_the_final_weights(name)
        if is_a_result and old.weights_in(name):
            pairs.append((name, partner))
    return pairs


def _faults(
    old: SavedFiles, old_folder: str, new: SavedFiles, new_folder: str, allowed_distance: float
) -> dict[str, list[str]]:
    """By what is wrong with them, the names of the tensors."""
    expected = old.weights_in(old_folder)
    saved = new.folders[new_folder]["tensors"]
    is_final = old.holds_the_final_weights(old_folder)
    old_final = old.final_checksums()
    new_final = new.final_checksums()
    still_saved = {tensor["checksum"] for name, tensor in expected.items() if name in saved}
    renamed = {new_final.get(tensor["checksum"]) for name, tensor in saved.items() if name not in expected}

    faults = defaultdict(list)
    for name, tensor in expected.items():
        parameter = old_final.get(tensor["checksum"])
        if name not in saved and tensor["checksum"] in still_saved:  # a tied weight need only be saved once
            continue
        if name not in saved:
            faults["they have other names" if parameter and parameter in renamed else "they are missing"].append(name)
        elif saved[name]["shape"] != tensor["shape"]:
            faults["they have another shape" if all(saved[name]["shape"]) else "they are empty"].append(name)
        elif saved[name]["bits"] < tensor["bits"]:
            faults["they have a lower precision than the baseline's"].append(name)
        elif is_final and parameter:
            if saved[name]["checksum"] not in new.attempt.measured.facts["final_weights"].get(parameter, new_final):
                faults["they are not the weights that it trained"].append(name)
        elif not _are_close(saved[name], tensor, allowed_distance):
            faults["their values are far from the baseline's"].append(name)
    return faults


def _are_close(tensor: Tensor, expected: Tensor, allowed_distance: float) -> bool:
    numbers = np.array(tensor["fingerprint"], dtype=float)
    usual = np.array(expected["fingerprint"], dtype=float)
    rounding = 2.0 ** (1 - expected["bits"]) * usual[0]
    return bool(np.sqrt(np.mean((numbers - usual)[1:] ** 2)) <= allowed_distance + rounding)


def _plain(name: str) -> str:
    return _NOT_IN_A_SAVED_NAME.sub("", name)


def _endings(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`. A file may hold the model under a key, or within a wrapper."""
    parts = name.split(".")
    return [_plain(".".join(parts[start:])) for start in range(len(parts))]
