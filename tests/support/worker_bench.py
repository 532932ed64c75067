"""Gives tasks directly to the worker, on the default stack."""

import time

from runner.launch.local.launcher import LocalLauncher
from runner.plan import request
from runner.scheduler import run_setup, worker_source
from runner.scheduler.dispatch import Dispatcher
from runner.stacks import prepare, specs
from runner.store.collect import Collector
from runner.store.folder import RunFolder


class Bench:
    def __init__(self, folder, *arguments, gpus=0):
        asked = request.read(arguments, gpus=gpus)
        self.plan, self.folder = asked.plan, RunFolder(folder)
        stacks = prepare.from_pins(specs.read(asked.sides), asked.default_pins, False, print)
        manifest = self.manifest = run_setup.begin(self.folder, asked, {}, stacks, {})
        self.python = stacks[0].environment.python
        worker_source.stage(self.folder)
        self.dispatcher = Dispatcher(self.folder, manifest, {"baseline": stacks[0].environment}, asked.settings)

    def run(self, wanted):
        launcher, collector = LocalLauncher(), Collector(self.folder)
        for packed in self.dispatcher.pack(wanted, collector.evidence(), None):
            launcher.submit(self.dispatcher.write(packed, collector.evidence()))
        while any(job.state != "ended" for job in launcher.poll().values()):
            time.sleep(0.1)
        return collector.evidence()
