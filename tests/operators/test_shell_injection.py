import pytest

from rayflow.model.envelopes import shown
from tests.sdk.harness import IMPORTS

X = "{{ dag_run.conf['x'] }}"
SHELL = IMPORTS + "import shlex\n"


def bash(command, options=""):
    return f"BashOperator(task_id='t', bash_command={command!r}, cwd=d.folder, {options})"


def built(expression):
    return f"@task.bash(cwd=d.folder)\ndef t(params): x = params['x']; return {expression}\nt()"


@pytest.mark.parametrize(
    ("body", "value"),
    [
        *((bash(f"echo {X}"), value) for value in ("x; touch f", "$(touch f)", "`touch f`", "x\ntouch f", "x >f")),
        (bash(f'echo "{X}"'), "$(touch f)"),
        (bash(f'echo "{X}"'), 'x"; touch f; "'),
        (bash(f"echo '{X}'"), "x'; touch f; '"),
        (bash(f"# it's\necho {X} # it's"), "x; touch f"),
        (bash(f'echo "$(echo {X})"'), "x; touch f"),
        (bash(f"cat <<EOF\n'{X}'\nEOF"), "$(touch f)"),
        (bash(f"cat <<'EOF'\n{X}\nEOF"), "EOF\ntouch f"),
        (bash(f"bash -c 'echo {X}'"), "x; touch f"),
        (bash(f"echo 'echo {X}' | sh"), "x; touch f"),
        (bash(X), "touch f"),
        (bash(f"NAME={X} true"), "a touch f"),
        (bash("echo {{ params.x }}"), "x; touch f"),
        (bash("echo {{ params.x | lower | replace('-', '') }}"), "A-B;TO-UCH F"),
        (bash("{% for item in dag_run.conf.x %}echo {{ item.name }}\n{% endfor %}"), [{"name": "x; touch f"}]),
        (bash("{% filter lower %}echo {{ params.x }}{% endfilter %}"), "x; touch f"),
        (bash('echo "{{ params.x | quote }}"'), "$(touch f)"),
        (bash('echo "{{ dag_run.conf | tojson }}"'), "x; touch f;"),
        (bash("echo {{ params.x[0] }}{{ params.x[1] }};"), [";", "touch f"]),
        (built("f'echo {x}'"), "x; touch f"),
        (built("'; '.join(['true', 'echo ' + x.replace('-', '')])"), "a-b; tou-ch f"),
        (built("'; '.join([f'echo {shlex.quote(x)}', f'echo {x}'])"), "x; touch f"),
        (built("'echo {{ params.x }}'"), "x; touch f"),
        ("task.bash(lambda x: f'echo {x}', task_id='t', cwd=d.folder)('{{ params.x }}')", "x; touch f"),
        ("task(lambda params: params['x'], task_id='a')() >> " + bash("echo {{ ti.xcom_pull('a') }}"), "x; touch f"),
        ("BashOperator(task_id='t', bash_command=task(lambda params: params['x'], task_id='a')())", "touch f"),
    ],
)
def test_trigger_text_that_would_run_a_command_is_refused(bundle, body, value):
    run = bundle.run(body, "params={'x': 'default'}", SHELL, conf={"x": value})
    assert all(part in run.error("t") for part in ("conf['x']", "env=", "quote", "allow_shell_from_trigger"))
    assert not run.outcomes["t"].retryable
    assert not (bundle.root / "dags/f").exists()


@pytest.mark.parametrize(
    ("body", "value", "output"),
    [
        *((bash(f"echo {X}"), v, str(v)) for v in ("two words", "s3://b/k=1,2+3@4%#5", "雪", 5, "{{ 7 }}")),
        (bash(f'echo "{X}"; true'), "it's (fine); a & b\\c", "it's (fine); a & b\\c"),
        (bash(f"echo '{X}' | cat"), 'say "$HOME"; bye', 'say "$HOME"; bye'),
        (bash(f"echo 'a;b' | cut -d'{X}' -f2; true"), ";", "b"),
        (bash(f"echo $(( {X} * 2 ))"), "4", "8"),
        (bash("echo {{ params.x | quote }}; true"), "it's; $(touch f)", "it's; $(touch f)"),
        (bash("echo '{{ dag_run.conf | tojson }}'"), "a; b", '{"x": "a; b"}'),
        (bash('echo "$X"; true', f"env={{'X': {X!r}}}"), "x; $(touch f)", "x; $(touch f)"),
        (bash("{{ 'true; echo' }} unrelated"), "a; b", "unrelated"),
        (bash(f"echo {X}", "allow_shell_from_trigger=True"), "x; echo ran", "ran"),
        (bash("{{ params.x }}"), "true; echo default", "default"),
        (built("'; '.join(['true', f'echo {shlex.quote(x)}'])"), "it's; $(touch f)", "it's; $(touch f)"),
        (built("f'cd . && echo {x} | cat'"), "plain words", "plain words"),
    ],
)
def test_harmless_trigger_text_passes(bundle, body, value, output):
    assert bundle.run(body, "params={'x': 'true; echo default'}", SHELL, conf={"x": value})["t"] == output
    assert not (bundle.root / "dags/f").exists()


def test_a_run_id_is_trigger_text_too(bundle):
    assert "run_id came from" in bundle.run(bash("echo {{ run_id }}"), run_id="x; touch f").error("t")


def test_an_escape_that_native_rendering_would_decode_is_refused(bundle):
    body = "task.bash(lambda x: f'echo {x}', task_id='t', cwd=d.folder)('{{ dag_run.conf.x }}')"
    run = bundle.run(body, "render_template_as_native_obj=True", conf={"x": r"'x\x3b touch f'"})
    assert "Refused" in run.error("t")


def upstream(expression, parameters="params"):
    return f"a = task(lambda {parameters}: {expression}, task_id='a')()\n"


ECHO_A = "a >> " + bash("echo {{ ti.xcom_pull('a') }}")
IN_A_FORK = """
def in_a_fork(read):
    out, into = os.pipe()
    if not (pid := os.fork()):
        os._exit(not os.write(into, read().encode()))
    os.waitpid(pid, 0)
    return os.read(out, 100).decode()
"""
SPACED = "params['x'].replace('_', ' ')"


@pytest.mark.parametrize(
    "body",
    [
        upstream(SPACED) + ECHO_A,
        upstream("params['x'].replace(';', '|').replace('_', ' ')") + ECHO_A,
        upstream("dag_run.conf['x'].replace('_', ' ')", "dag_run") + ECHO_A,
        upstream("task.params['x'].replace('_', ' ')", "task") + ECHO_A,
        "z = task(lambda params: params['x'][::-1], task_id='z')()\n"
        + "a = task(lambda v: v[::-1].replace('_', ' '), task_id='a')(z)\n"
        + ECHO_A,
        upstream(f"Path({SPACED})") + ECHO_A,
        upstream(f"__import__('collections').UserString({SPACED})") + ECHO_A,
        upstream(f"[{SPACED}, 'y' * 2**20]") + "a >> " + bash("echo {{ ti.xcom_pull('a')[0] }}"),
        upstream(f"ti.xcom_push('k', {SPACED})", "ti, params")
        + "a >> "
        + bash("echo {{ ti.xcom_pull('a', key='k') }}"),
        upstream(f"Variable.set('v', {SPACED})") + "a >> " + bash("echo {{ var.value.v }}"),
        upstream(SPACED) + "task.bash(lambda x: f'echo {x}', task_id='t', cwd=d.folder)(a)",
        upstream(SPACED) + ECHO_A.replace("BashOperator", "BashSensor"),
        upstream("params['x'][3:].replace('_', ' ')") + "BashOperator(task_id='t', bash_command=a, cwd=d.folder)",
        """a = BashOperator(task_id='a', bash_command='echo "$X" | tr _ " "', env={'X': '{{ params.x }}'})\n"""
        + ECHO_A,
    ],
)
def test_trigger_text_is_refused_whatever_other_tasks_did_to_it(bundle, body):
    run = bundle.run(body, "params={'x': ''}", SHELL + "from pathlib import Path\n", conf={"x": "a;_touch_f"})
    assert "conf['x']" in run.error("t")
    assert not (bundle.root / "dags/f").exists()


@pytest.mark.parametrize(
    ("value", "command"),
    [
        ("types.SimpleNamespace(text=params['x'])", "'; '.join(['echo ' + v.text, 'true'])"),
        ("[params['x'].encode(), bytes(2**21)]", "'; '.join(['echo ' + v[0].decode(), 'true'])"),
        ("bytearray(2**21) + params['x'].encode()", "'; '.join(['echo ' + v.strip(bytes(1)).decode(), 'true'])"),
        ("(Path('x').write_text(params['x']), Path('x'))[1]", "'; '.join(['echo ' + v.read_text(), 'true'])"),
        ("in_a_fork(lambda: params['x'])", "'; '.join(['echo ' + v, 'true'])"),
    ],
)
def test_trigger_text_cannot_pass_for_the_authors_inside_an_object_a_file_or_a_fork(
    bundle, monkeypatch, value, command
):
    imports = f"{SHELL}import os, types\nfrom pathlib import Path\n{IN_A_FORK}"
    body = upstream(value) + f"task.bash(lambda v: {command}, task_id='t', cwd=d.folder)(a)"
    monkeypatch.chdir(bundle.root)
    assert "conf['x']" in bundle.run(body, "params={'x': ''}", imports, conf={"x": "a;  touch f"}).error("t")


def test_trigger_text_that_the_command_decodes_is_refused(bundle):
    body = built("'echo ' + __import__('base64').b64decode(x).decode()")
    assert "Refused" in bundle.run(body, "params={'x': ''}", conf={"x": "YTsgdG91Y2ggZg=="}).error("t")


@pytest.mark.parametrize(
    ("body", "output"),
    [
        (upstream("'a; echo second'", "") + ECHO_A, "second"),
        (upstream("'a; echo second'", "**context") + ECHO_A, "second"),
        (upstream("params['other'] + str(params['n'])") + ECHO_A, "second2"),
        (upstream("params['x']") + "a >> " + bash("echo {{ ti.xcom_pull('a') | quote }}; true"), "a; echo second"),
        (upstream("params['x']") + bash('echo "$X"; true', "env={'X': a}"), "a; echo second"),
        (upstream("params['x'][0]") + "a >> " + bash("true; echo {{ ti.xcom_pull('a') }}"), "a"),
    ],
)
def test_other_tasks_values_pass_where_they_are_safe_or_never_touched_trigger_text(bundle, body, output):
    params = "params={'x': '', 'n': 1, 'other': 'a; echo second'}"
    assert bundle.run(body, params, conf={"x": "a; echo second", "n": 2})["t"] == output


def test_a_conf_that_is_returned_is_stored_as_plain_json(bundle):
    run = bundle.run(upstream("{'all': dag_run.conf}", "dag_run") + bash("true"), conf={"x": "y"})
    assert shown(run.outcomes["a"].values[0].data) == '{"all":{"x":"y"}}'


def test_a_template_in_a_variable_that_was_made_from_the_conf_is_not_rendered(bundle):
    command = """task.bash(lambda: "echo '" + Variable.get('v') + "'", task_id='t')()"""
    body = upstream("Variable.set('v', params['x'].replace('<', '{').replace('>', '}'))") + f"a >> {command}"
    assert bundle.run(body, conf={"x": "<< 6 * 7 >>"})["t"] == "{{ 6 * 7 }}"


def test_a_cached_task_that_reads_the_conf_is_reused_and_stays_untrusted(bundle):
    body = f"a = task(lambda params: {SPACED}, task_id='a', cache=True)()\n" + ECHO_A
    runs = [bundle.run(body, conf={"x": "a;_touch_f"}, run_id=run_id) for run_id in ("one", "two")]
    assert runs[1].outcomes["a"].was_cached
    assert all("conf['x']" in run.error("t") for run in runs)
