"""A target and a drafter in memory, with the traffic and the costs that real servers have."""

from spectre.cli.status_text import describe
from spectre.draft.engine import Limits
from spectre.settings import RELEASE
from spectre.target.report import report
from tests.doubles.memory_fleet import World

OF_A_SERVER = {"release": RELEASE, "without_drafts": {}, "self_check": "passed", "switched_off": []}


class Pair:
    def __init__(self, mode="auto", drafter=None, wire=None, **target):
        self.world = World(wire=wire)
        self.drafter = self.world.add_drafter(**(drafter or {}))
        self.target = self.world.add_target(mode, **target)
        self.coordinator = self.target.coordinator

    def start(self, count, length=8, **kind):
        request = self.coordinator.requests.open(None, self.world.prompts(1, length)[0], count, **kind)
        return self.target.prefill([request], 0.02)[0]

    def start_undrafted(self, skip_reason, **kind):
        """It keeps no length, so it stays in the batch until `finish`."""
        request = self.coordinator.requests.open(None, [], 0, skip_reason, **kind)
        self.coordinator.introduce([request])
        self.coordinator.requests.start([request], [1])
        self.target.running.append(request)
        return request

    def run(self, rounds):
        done = []
        for _ in range(rounds):
            if not self.target.running:
                break
            done.append(self.target.run_round())
        self.target.catch_up(0)
        return done

    def placement(self, request):
        return self.coordinator.fleet.placements.of[request]

    def finish(self):
        while self.target.running:
            self.coordinator.close(self.target.running.pop())

    def serve(self, count, length=8, **kind):
        """Runs one request alone, and returns how many of its tokens were accepted drafts."""
        before = self.status["totals"]["accepted_tokens"]
        self.start(count, length, **kind)
        self.run(count)
        return self.status["totals"]["accepted_tokens"] - before

    def pass_plain_steps(self, batch=1):
        """Gets the first batch size's timed plain steps over with, so that the next rounds are all wide."""
        for _ in range(batch):
            self.start(1000)
        self.run(60)
        self.finish()
        self.target.idle(61)
        self.target.widths.clear()

    def time_plain_rounds(self, batch, rounds=3):
        for _ in range(batch):
            self.start_undrafted("short", is_traffic=False)
        self.run(rounds)
        self.finish()

    def slow_prefills(self, token_seconds):
        engine = self.drafter.engine
        engine.prefill_seconds = lambda tokens: engine.step_seconds + token_seconds * tokens

    @property
    def status(self):
        return report(self.coordinator)

    @property
    def diagnosis(self):
        return self.status["diagnosis"]

    @property
    def text(self):
        return describe([self.status | OF_A_SERVER])


def limits(sequences=48, step_rows=64):
    return Limits(sequences=sequences, tokens=10**6, length=10**5, step_rows=step_rows)
