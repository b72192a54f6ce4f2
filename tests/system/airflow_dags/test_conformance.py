import pytest

from tests.conformance.suite import CASES, run_cases

NAMES = list(CASES["cases"])


@pytest.fixture(scope="module")
def problems(rayflow):
    return run_cases(rayflow, NAMES)


@pytest.mark.parametrize("case", NAMES)
@pytest.mark.parametrize(
    "rayflow", ["RayExecutor", pytest.param("LocalExecutor", marks=pytest.mark.slow)], indirect=True
)
def test_result_is_the_one_recorded_from_airflow(problems, case):
    assert problems[case] == []
