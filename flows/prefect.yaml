# `nerp serve` deploys these. To do it yourself, start a process worker on the pool `nerp`, and run
# `prefect deploy --all` in the folder that relative paths should resolve against.
name: nerp

# The flows come from the installed package, so there is no code to fetch.
pull: []

definitions:
  pool: &pool
    name: nerp
    job_variables:
      working_dir: "{{ $PWD }}"
      env:
        PREFECT_LOGGING_EXTRA_LOGGERS: nerp
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
        DO_NOT_TRACK: "1"

deployments:
  - name: evaluate
    entrypoint: nerp.flows.evaluate.evaluate
    work_pool: *pool

  - name: fit
    entrypoint: nerp.flows.fit.fit
    work_pool: *pool

  - name: refresh-graphs
    entrypoint: nerp.flows.graphs.refresh_graphs
    work_pool: *pool
    schedules:
      - slug: nightly
        cron: "0 3 * * *"
        active: false
