from harness import python

JOBS = """
import contextlib, os, time, types
from dataclasses import dataclass
from inductor_xpu_norm.bench import workers

def start(_):
    workers.Worker.current = types.SimpleNamespace(prepared={}, on_device=contextlib.nullcontext)

@dataclass(frozen=True)
class Job:
    does: str

    def prepare(self, worker):
        actions = {"raises": lambda: 1 / 0, "dies": lambda: os._exit(1), "hangs": lambda: time.sleep(900)}
        actions |= {"slow": lambda: time.sleep(1), "slower": lambda: time.sleep(4)}
        actions.get(self.does, int)()
        return lambda: {"pid": os.getpid()}

if __name__ == "__main__":
    workers._start = start
    with workers.Pool(2) as pool:
        results = dict(pool.stream(map(Job, ("raises", "fine", "dies"))))
        assert "ZeroDivisionError" in results[Job("raises")]["error"] and results[Job("dies")]["error"]
        assert [sorted(each) for each in pool.in_turns([Job("fine"), Job("fine")], 2)] == [["pid"], ["pid"]]
        assert not [*pool.stream([Job("slow")], time.time() + 0.01)]
        assert [job.does for job, _ in pool.stream([Job("slower")])] == ["slow", "slower"]
        assert [job.does for job, _ in pool.stream([Job("hangs"), Job("fine")], time.time() + 3)] == ["fine"]
        assert len([*pool.stream([Job("fine")] * 3)]) == 3
    print("done")
"""


def test_the_pool_survives_failures_and_gives_up_a_job_that_runs_out_of_time(tmp_path):
    assert python(JOBS, cwd=tmp_path).stdout == "done\n"
