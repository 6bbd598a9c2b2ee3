from types import SimpleNamespace

from graft.experimental.branch_draft.assistant.race import Load, Race


class Clock:
    """Stands in for the GPU's events."""

    now, is_caught_up = 0.0, True

    def mark(self):
        at = self.now
        return SimpleNamespace(
            at=at, query=lambda: self.is_caught_up, elapsed_time=lambda end: end.at - at
        )

    def draft(self, race, load, is_typical=True, **ms):
        with race.run(load, is_typical) as path:
            self.now += ms[path]
        return path


def test_each_load_keeps_the_path_that_was_faster_for_it():
    clock = Clock()
    race, short, long = Race(clock.mark), Load.of(1, 900), Load.of(1, 70_000)
    clock.draft(race, short, kernel=500, loop=500)  # a cold start does not decide
    for _ in range(10):
        clock.draft(race, short, kernel=1, loop=2)
        clock.draft(race, long, kernel=3, loop=2)
    for _ in range(3):
        assert clock.draft(race, Load.of(1, 2048), False, kernel=9, loop=1) == "kernel"
        assert clock.draft(race, long, kernel=1, loop=9) == "loop"


def test_prefills_are_not_timed_and_the_gpu_is_never_waited_for():
    clock = Clock()
    race, load, clock.is_caught_up = Race(clock.mark), Load.of(2, 5), False
    assert {clock.draft(race, load, False, kernel=9, loop=1) for _ in range(20)} == {"loop"}
    paths = [clock.draft(race, load, kernel=1, loop=2) for _ in range(12)]
    assert paths == ["kernel", "loop"] * 5 + ["loop"] * 2
    clock.is_caught_up = True
    assert clock.draft(race, load, kernel=1, loop=2) == "kernel"
