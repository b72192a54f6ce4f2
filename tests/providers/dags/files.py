from datetime import timedelta

from airflow.providers.sftp.sensors.sftp import SFTPSensor
from airflow.sdk import DAG

with DAG("files", default_args={"mode": "reschedule", "poke_interval": 0.5, "retries": 2, "retry_delay": 0}):
    SFTPSensor(task_id="arrives", path="/arrives")
    SFTPSensor(task_id="never", path="/never", timeout=2)
    SFTPSensor(task_id="slow", path="/slow", execution_timeout=timedelta(seconds=8), retries=10)
