"""The same shapes as plain Ray tasks, with nothing stored. It joins the cluster that Rayflow has started."""

import time

import ray


@ray.remote
def increment(number):
    return number + 1


def timed(work, expected):
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    assert result == expected, result
    return seconds


def chain(length, step=increment):
    def work():
        value = 0
        for _ in range(length):
            value = step.remote(value)
        return ray.get(value)

    return timed(work, length)


def wide_map(size, step=increment):
    return timed(lambda: sum(ray.get([step.remote(number) for number in range(size)])), size * (size + 1) // 2)


def three_tasks(runs):
    def work():
        return sum(ray.get([increment.remote(increment.remote(increment.remote(0))) for _ in range(runs)]))

    return timed(work, 3 * runs)


def function_of(body):
    exec(f"def step(number):\n    {body}", namespace := {})
    return namespace["step"]


def gpu_chain(body, length):
    """Ray ends a GPU task's process with the task."""
    return chain(length, ray.remote(num_gpus=1)(function_of(body)))


def fresh_map(body, size):
    return wide_map(size, ray.remote(max_calls=1)(function_of(body)))


@ray.remote(num_gpus=1, num_cpus=0)
class OnGpu:
    def one(self):
        return 1


def gpu_actors(count):
    """One after another, each in a new process."""

    def one():
        actor = OnGpu.remote()
        result = ray.get(actor.one.remote())
        ray.kill(actor)
        return result

    return timed(lambda: sum(one() for _ in range(count)), count)


@ray.remote(num_cpus=0)
class Echo:
    def echo(self, payload):
        return payload


def callers_costs(calls=2000, actors=6):
    """The CPU seconds of this process for a call as the scheduler makes it, and for starting and ending an actor."""
    actor = Echo.remote()
    ray.get(actor.echo.remote(b""))
    began = time.process_time()
    for _ in range(calls // 10):
        assert all(future.result() for future in [actor.echo.remote(bytes(500)).future() for _ in range(10)])
    called = time.process_time()
    gpu_actors(actors)
    return (called - began) / calls, (time.process_time() - called) / actors
