"""Reading the database of an Airflow. Nothing here writes to it."""
