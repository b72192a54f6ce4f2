"""The real leader on a real database, stepped by hand, with a fake executor and a clock that tests move."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from sqlalchemy import select, update

from rayflow.model.dag_spec import DagHeader, DagSpec, Schedule, instance_name
from rayflow.model.protocol.work import RunRequest
from rayflow.model.states import TaskState
from rayflow.operations import teams
from rayflow.operations.runs import clear_and_mark, triggering
from rayflow.operations.runs.pending_reason import why
from rayflow.operations.runs.scopes import Scope
from rayflow.processor.parsing.parse import Result
from rayflow.processor.recorder import Recorder
from rayflow.scheduler.leader import Leader
from rayflow.settings import load_settings
from rayflow.store import pools
from rayflow.store.coordination import lease, outbox
from rayflow.store.db import schema
from rayflow.timetables import from_schedule, to_spec
from tests.scheduler.fake_executor import FakeExecutor, succeed

DAY_1 = datetime(2024, 1, 1, tzinfo=UTC)


def day(number):
    return DAY_1 + timedelta(days=number - 1)


def every(schedule, start=DAY_1, end=None, catchup=True, **fields):
    timetable = from_schedule(schedule, "UTC", cron_data_intervals=True, delta_data_intervals=True)
    return Schedule(to_spec(timetable), start_date=start, end_date=end, catchup=catchup, **fields)


class ManualThread:
    """In place of the thread for large steps, which then run only when a test says so."""

    def __init__(self):
        self.waiting = deque()

    def submit(self, work):
        self.waiting.append((future := Future(), work))
        return future

    def run_one(self):
        future, work = self.waiting.popleft()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


class Scheduler:
    def __init__(self, database, home, clock, executor=None, **settings):
        self.database, self.clock = database, clock
        environ = {f"RAYFLOW__{name.upper()}": str(value) for name, value in settings.items()}
        self.settings = load_settings(environ | {"RAYFLOW_HOME": str(home)})
        self.executor = executor or FakeExecutor()
        self.behaviour = self.executor.behaviour
        self._conn = database.engine.connect()
        self._snapshots = 0
        self.large_steps = ManualThread()
        self.restart()

    def restart(self):
        with self.database.write() as conn:
            generation = lease.take(conn, lease.read(conn), "test")
        self.leader = Leader(self.settings, self.database, self._conn, {"RayExecutor": self.executor}, generation)
        self.leader._large_steps._thread = self.large_steps
        self.leader._take_over()

    def close(self):
        self._conn.close()

    def step(self):
        self.leader.wake()
        self.handle_events()
        self.batches._next_round = self.leader._rpc._rests_until = 0
        self.leader._pass()

    def handle_events(self):
        self.leader._handle_events(timeout=0)

    @property
    def batches(self):
        return self.leader.manager.batches

    def settle(self, with_large_steps=True):
        """Run until nothing more happens without the clock or a held attempt."""
        quiet = 0
        while quiet < 2:
            while with_large_steps and self.large_steps.waiting:
                self.large_steps.run_one()
            for batch in self.batches.in_flight.values():
                if not (quiet and batch.running) or batch.stopping or batch.dying:
                    batch.polling.next_at = 0
            self.leader._runs._locked = dict.fromkeys(self.leader._runs._locked, 0)
            before = len(self.executor.started), len(self.executor.workers)
            had_news = self.rows("signal")
            self.step()
            now = datetime.now(UTC)
            is_due = (self.leader._runs.next_wake(now) or now + timedelta(1)) <= now
            is_due |= self.leader._has_work_left() or bool(with_large_steps and self.large_steps.waiting)
            has_moved = before != (len(self.executor.started), len(self.executor.workers))
            placement = self.leader.manager.placement
            quiet = 0 if has_moved or is_due or had_news else quiet + (not placement.is_resting)
            if placement.is_resting:
                placement.rests_until = 0
        self.step()

    def advance(self, **span):
        self.clock.shift(timedelta(**span))
        self.settle()

    def deploy(self, dag_id, *tasks, schedule=None, paused=False, **header):
        self.deploy_file(f"dags/{dag_id}.py", [dag_id], *tasks, schedule=schedule, paused=paused, **header)

    def deploy_file(self, file, dag_ids, *tasks, schedule=None, paused=False, **header):
        specs = [DagSpec(DagHeader(dag_id, file, schedule or every(None), **header), tasks) for dag_id in dag_ids]
        self._snapshots += 1
        with self.database.write() as conn:
            recorder = Recorder(conn, f"snapshot-{self._snapshots}", datetime.now(UTC), paused, ())
            recorder.record(file, Result(specs, None), same_inputs=False)

    def do(self, operation, *arguments, **options):
        with self.database.write() as conn:
            result = operation(conn, *arguments, **options)
        self.settle()
        return result

    def trigger(self, dag_id, **fields):
        run = self.launch(dag_id, **fields)
        self.settle()
        return run

    def launch(self, dag_id, **fields):
        """Without a pass."""
        return triggering.trigger_run(self.database, RunRequest(dag_id, **fields), "test")

    def trigger_for(self, dag_id, team, user="ann", priority=0):
        run = triggering.trigger_run(self.database, RunRequest(dag_id, priority=priority), f"rest_api:{user}")
        self.do(lambda conn: conn.execute(update(schema.dag_run).filter_by(id=run.id).values(team=team)))
        return run

    def set_team(self, name, accelerator_type=None, **quota):
        self.do(teams.set_team, name, accelerator_type, quota)

    def clear(self, run, *task_ids, states=None, latest=None, **scope):
        targets = [(name, None) if isinstance(name, str) else name for name in task_ids] or None
        return self.do(
            clear_and_mark.clear, Scope(run.dag_id, run.run_id, tasks=targets, **scope), states=states, latest=latest
        )

    def mark(self, run, task_id, state, **scope):
        self.do(
            clear_and_mark.mark,
            Scope(run.dag_id, run.run_id, tasks=[(task_id, None)], **scope),
            TaskState(state),
            "ann",
        )

    def set_pool(self, name, slots, **fields):
        def put(conn):
            pools.table.put(conn, {"name": name, "slots": slots} | fields)
            outbox.send(conn, outbox.Subject.POOL, [name])

        self.do(put)

    def end(self, name, fields=None):
        """End the oldest held attempt of that name."""
        next(attempt for attempt in self.held() if attempt.name == name).end(fields or succeed())
        self.settle()

    def held(self):
        return [attempt for attempt in self.executor.started if not attempt.outcome and attempt.worker.is_alive]

    def started(self):
        return [attempt.name for attempt in self.executor.started if not attempt.order.callback]

    def rows(self, name, /, **equal):
        table = schema.metadata.tables[name]
        with self.database.read() as conn:
            return conn.execute(select(table).filter_by(**equal).order_by(*table.primary_key)).all()

    def runs(self, dag_id):
        return sorted(self.rows("dag_run", dag_id=dag_id), key=lambda row: row.logical_date or row.run_after)

    def state(self, run):
        return self.rows("dag_run", id=run.id)[0].state

    def states(self, run):
        rows = self.rows("task_instance", run=run.id)
        return {instance_name(row.task_id, row.map_index): row.state for row in rows}

    def answer(self, question):
        return self.leader._rpc.of_this_moment()(question)

    def why(self, run, task_id, map_index=-1):
        with ThreadPoolExecutor(1) as asker:
            asked = asker.submit(why, self.database, run.dag_id, run.run_id, task_id, map_index)
            while not asked.done():
                self.step()
            return " ".join(reason.sentence for reason in asked.result())
