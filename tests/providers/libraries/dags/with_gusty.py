"""An Airflow DAG from the folder reports."""

from pathlib import Path

from gusty import create_dag

dag = create_dag(str(Path(__file__).with_name("reports")), latest_only=False)
