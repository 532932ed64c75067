"""What the worker does on a GPU, as far as that can be told with torch for the CPU. unittest runs it."""

import contextlib
import json
import math
import os
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from runner.protocol.measures import SKETCH_ELEMENTS, SKETCH_ERROR
from runner.protocol.placement import Placement
from runner.protocol.records import Recorder
from runner.protocol.task_specs import TrainingSpec
from runner.worker import devices
from runner.worker.context import Context
from runner.worker.probes import memory
from runner.worker.probes.base import ProbeConfig
from runner.worker.recording import production_observer
from runner.worker.recording.probe_runner import ProbeRunner
from runner.worker.state.fingerprint import sketch
from runner.worker.state.reader import StateReader
from runner.worker.stream_delays import StreamDelays
from runner.worker.tasks import training
from tests.in_stack.stand_in_device import NAME, PlacementError, StandInDevice

MIB = 2**20


class WithContext(unittest.TestCase):
    def context(self, device):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.records = Path(folder.name, "records")
        recorder = Recorder(self.records, os.open(os.devnull, os.O_WRONLY))
        return Context(0, 0, 1, Placement(device), 1, Path(folder.name), recorder)


class TheStandIn(unittest.TestCase):
    def test_it_refuses_what_cuda_would(self):
        with StandInDevice():
            there = torch.ones(3).to(NAME) * 2
            for misuse in (lambda: there + torch.ones(3), there.numpy, lambda: torch.cat([torch.ones(1), there])):
                self.assertRaises(PlacementError, misuse)
            self.assertEqual((there.cpu() + torch.ones(3)).numpy().tolist(), [3, 3, 3])


class Allocations(TorchDispatchMode):
    """Notes the size of each tensor that an operator makes, other than a view."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        given = {storage.data_ptr() for storage in _storages((arguments, options))}
        self.sizes += [storage.nbytes() for storage in _storages(result) if storage.data_ptr() not in given]
        return result


def _storages(nested):
    return [leaf.untyped_storage() for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


class ProbesOnLargeTensors(WithContext):
    def largest_allocation(self, rows):
        model = torch.nn.Linear(1024, rows, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        probes = ProbeRunner(self.context("cpu"), ProbeConfig(last_step=1))
        allocations = Allocations()
        with allocations:
            probes.loaded(StateReader(model, optimizer), 1)
        model(torch.randn(2, 1024)).square().mean().backward()
        with allocations:
            probes.before_update()
        optimizer.step()
        with allocations:
            probes.step_ends(1, 1.0, None)
            probes.finished()
        records = [json.loads(line) for line in self.records.read_text().splitlines()]
        self.assertEqual([record for record in records if record["kind"] == "probe_failed"], [])
        self.assertLessEqual({"weights", "gradients", "update", "second_moment"}, {r.get("measure") for r in records})
        return max(allocations.sizes)

    def test_no_probe_makes_more_than_a_chunk_whatever_the_size(self):
        self.assertEqual(self.largest_allocation(rows=2048), self.largest_allocation(rows=20480))
        self.assertLess(self.largest_allocation(rows=2048), 17 * MIB)

    def test_a_sketch_gives_the_size_of_a_change_exactly_or_within_its_stated_error(self):
        torch.manual_seed(0)
        for elements, error in ((SKETCH_ELEMENTS, 1e-9), (5_000_000, SKETCH_ERROR)):
            before = torch.randn(elements, dtype=torch.float64)
            for change in (torch.randn(elements), torch.randn(elements).sign(), torch.arange(elements) % 4096 == 7):
                change = 1e-3 * change.double()
                estimate = (sketch(before + change) - sketch(before)).norm()
                self.assertTrue(math.isclose(estimate, change.norm(), rel_tol=error), (estimate, change.norm()))


@dataclass(frozen=True)
class Stream:
    name: str
    device: int = 0


class Delays(unittest.TestCase):
    """torch's own `torch.cuda.stream`, over streams that are only names."""

    def test_each_stream_is_delayed_in_its_turn_and_none_after_the_end(self):
        current = [Stream("compute")]
        delayed = []
        stand_ins = {
            "current_stream": lambda device=None: current[-1],
            "set_stream": current.append,
            "_get_device_index": lambda *_: 0,
            "_sleep": lambda cycles: delayed[-1].add(current[-1].name),
        }

        def take_a_step():
            for name in ("gather", "reduce"):
                with torch.cuda.stream(Stream(name)):
                    pass

        with mock.patch.multiple(torch.cuda, **stand_ins):
            delays = StreamDelays(report_progress=lambda: None)
            for _ in range(5):
                delayed.append(set())
                delays.next_turn()
                take_a_step()
            delays.stop()
            delayed.append(set())
            take_a_step()
        self.assertEqual(delayed, [{"gather", "reduce"}, {"compute"}, {"gather"}, {"reduce"}, {"compute"}, set()])


class Modes(WithContext):
    def start(self, device, **changes):
        """Runs a training task up to its scenario."""
        spec = TrainingSpec(**json.loads(os.environ["SPEC"]) | changes)
        torch.backends.cudnn.allow_tf32 = True
        self.addCleanup(torch.use_deterministic_algorithms, False)
        with mock.patch.multiple(training, Rows=mock.DEFAULT, import_module=mock.DEFAULT) as replaced:
            replaced["Rows"].return_value.tokens_per_step = 1
            training.run(self.context(device), vars(spec))
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    def test_a_gpu_keeps_the_attention_kernel_that_strict_determinism_would_refuse(self):
        self.assertEqual(self.start("cuda"), (True, True))
        self.assertEqual(self.start("cpu"), (True, False))

    def test_production_has_no_deterministic_mode(self):
        self.assertFalse(self.start("cuda", run_as="production")[0])

    def test_tf32_is_off_on_a_gpu_and_the_report_is_told(self):
        self.start("cuda")
        self.assertFalse(torch.backends.cudnn.allow_tf32)
        self.assertIn("TF32 is off", self.records.read_text())

    def test_the_report_is_told_if_hub_kernels_are_off(self):
        for value, is_told in (("NO", True), ("YES", False)):
            with mock.patch.dict(os.environ, USE_HUB_KERNELS=value):
                self.start("cuda", driver="engine")
            self.assertIs("hub kernels are off" in self.records.read_text(), is_told)

    def test_a_twin_says_so_if_every_kernel_is_waited_for(self):
        for value, is_told in (("1", True), ("0", False)):
            with mock.patch.object(production_observer, "StreamDelays"), mock.patch.object(devices, "synchronize"):
                observer = production_observer.ProductionObserver(self.context("cuda"), ProbeConfig(1))
                with (
                    mock.patch.dict(os.environ, CUDA_LAUNCH_BLOCKING=value),
                    mock.patch.object(ProbeRunner, "finished"),
                ):
                    observer.finished()
            self.assertIs("No race" in self.records.read_text(), is_told)

    def test_memory_is_read_only_once_nccls_watchdog_has_freed_the_last_collectives(self):
        probe = memory.MemoryProbe(self.context("cuda"), ProbeConfig(1, steps_with_costs=1))
        with mock.patch("time.sleep") as sleep, mock.patch.object(devices, "allocated_bytes", return_value=None):
            probe.on_step_end(1, applied=True)
        self.assertGreater(sleep.call_args.args[0], 0.1)


class Forking(unittest.TestCase):
    def test_it_is_allowed_only_while_the_driver_says_that_it_is_not_initialised(self):
        for status, allowed in ((3, True), (0, False), (100, False)):
            driver = SimpleNamespace(cuDeviceGetCount=lambda count, status=status: status)
            with mock.patch("ctypes.CDLL", return_value=driver):
                self.assertIs(devices.can_fork("cuda"), allowed)
        with mock.patch("ctypes.CDLL", side_effect=OSError):
            self.assertFalse(devices.can_fork("cuda"))

    def test_on_rocm_it_is_allowed_until_the_drivers_file_is_open(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(torch.version, "hip", "6.4"))
            self.assertTrue(devices.can_fork("cuda"))
            stack.enter_context(mock.patch("os.path.realpath", return_value="/dev/kfd"))
            self.assertFalse(devices.can_fork("cuda"))
