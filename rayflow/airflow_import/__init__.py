"""`rayflow db import-airflow`: carrying an Airflow's state over. `store/airflow/` has the SQL that reads it."""
