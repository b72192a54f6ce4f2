operator: airflow.providers.standard.sensors.bash.BashSensor
bash_command: "true"
dependencies: [pull]
depends_on_past: true
