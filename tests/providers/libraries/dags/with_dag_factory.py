"""Airflow DAGs from factory.yml."""

from pathlib import Path

from dagfactory import load_yaml_dags

load_yaml_dags(globals(), config_filepath=str(Path(__file__).with_name("factory.yml")))
