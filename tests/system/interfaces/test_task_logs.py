from tests.deployment import eventually


def test_prints_logging_and_subprocesses_are_kept_in_order(start):
    run = start(r"""
        @task
        def talk():
            print("one")
            logging.getLogger(__name__).info("two")
            subprocess.run("echo three >&2", shell=True)
            os.write(1, b"four \xff\0\n")
        talk() >> task(lambda: print("other"), task_id="next")()
    """)
    assert run.wait() == "success"
    one, two, three, four = run.log("talk").splitlines()
    assert (one, two[-10:], three, four) == ("one", "INFO - two", "three", "four \ufffd\\0")
    assert run.log("next") == "other"


def test_a_long_log_can_be_followed_and_is_kept_whole(start, tmp_path):
    run = start("""
        @task
        def talk():
            for number in range(5000):
                print("line", number)
            while not (SCRATCH / "go").exists():
                time.sleep(0.05)
            print("last")
        talk()
    """)
    run.wait_for("talk", "running")
    eventually(lambda: "line 4999" in run.log("talk"))
    (tmp_path / "go").touch()
    assert run.wait() == "success"
    assert run.log("talk").splitlines() == [*(f"line {number}" for number in range(5000)), "last"]


def test_secrets_are_masked_in_logs_errors_and_rendered_fields(rayflow, start):
    rayflow.call("POST", "/variables", {"key": "service_password", "value": "tiger-lily"})
    run = start("""
        @task
        def leak(text):
            print("the password is", text)
            raise ValueError(text)
        leak("{{ var.value.service_password }}")
    """)
    assert run.wait() == "failed"
    assert "the password is ***" in run.log("leak")
    assert "tiger-lily" not in run.log("leak") + str(run.instance("leak"))


def test_a_worker_holds_no_credentials(start):
    run = start("task(lambda: ' '.join(os.environ) + Path('/proc/self/environ').read_text(), task_id='look')()")
    assert run.wait() == "success"
    assert "RAYFLOW_HOME" in run.value("look")
    assert "SQL_ALCHEMY_CONN" not in run.value("look")
    assert "ADMIN_PASSWORD" not in run.value("look")


def test_a_traceback_is_logged_once_whatever_the_task_has_done_to_logging(start):
    run = start("""
        @task(on_failure_callback=lambda context: {}["in the callback"])
        def meddle(how):
            import io, logging.config, sys
            if how == "silence":
                logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL", "handlers": []}})
                logging.disable()
                sys.stdout = sys.stderr = io.StringIO()
                sys.tracebacklimit = 0
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            else:
                logging.basicConfig(force=True)
            raise ValueError(f"after {how}")
        meddle.expand(how=["silence", "basicConfig"])
    """)
    assert run.wait() == "failed"
    for log in (run.log("meddle", map_index=index) for index in (0, 1)):
        own, callbacks = log.split("A callback failed")
        assert (own.count("in meddle"), own.count("ValueError: after")) == (1, 1) and "KeyError" in callbacks
