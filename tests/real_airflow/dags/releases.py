"""The names that the other files use, from wherever the release that reads them has them."""

import os
from importlib import import_module

IS_THIRD = os.environ["WRITTEN_FOR"].startswith("3")

if IS_THIRD:
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
    from airflow.sdk import DAG, Asset, Variable, task, task_group
else:
    from airflow import DAG
    from airflow.datasets import Dataset as Asset
    from airflow.decorators import task, task_group
    from airflow.models import Variable
    from airflow.operators.empty import EmptyOperator
    from airflow.sensors.external_task import ExternalTaskSensor

# Airflow 2.10 brought aliases, and extras of events.
Alias = getattr(
    import_module("airflow.sdk" if IS_THIRD else "airflow.datasets"), "AssetAlias" if IS_THIRD else "DatasetAlias", None
)

__all__ = ["DAG", "Alias", "Asset", "EmptyOperator", "ExternalTaskSensor", "Variable", "task", "task_group"]
