"""A project whose `run` goes through the simulator. Policy is tested there, at real time scales."""

from lab.standin.engine import Hardware
from pipeline.planning.plan import decode, read_lines
from support import Project, Result

SLOW = Hardware(slots=16, speed=25)


class SimulatedProject(Project):
    def __init__(self, folder, simulation):
        super().__init__(folder)
        self.simulation = simulation
        self.at = simulation.at

    def run(self, *more, code=0):
        outcome = self.simulation.run("--config", self.config, *more, limit=86_400)
        result = Result(outcome.code, outcome.out, outcome.err)
        assert result.code == code, result.text
        self.seconds = outcome.seconds
        return result

    def during(self, start, end, server, *faults):
        """The server has these faults from `start` to `end`, in seconds."""
        self.at(start, lambda: server.faults.update(faults))
        self.at(end, lambda: server.faults.difference_update(faults))

    def sample(self, seconds, value):
        """A list that gains `value()` at each of these times."""
        values = []
        for second in seconds:
            self.at(second, lambda: values.append(value()))
        return values

    def in_plan_order(self):
        """The numbers of its `questions`."""
        self.run("--plan-only")
        prompts = map(decode, read_lines(self.out / "d", 10**6))
        return [int(prompt.exchanges[0].messages[0]["content"].split()[1]) for prompt in prompts]
