description: From files
schedule: "15 4 * * 1"
catchup: true
max_active_runs: 3
default_args:
  owner: data
  start_date: !datetime [2024, 1, 1]
  retries: 3
  retry_delay: !timedelta "minutes: 7"
