shop:
  target: test
  outputs:
    test:
      type: duckdb
      path: "{{ env_var('WAREHOUSE') }}"
