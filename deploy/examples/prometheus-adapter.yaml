# Values for prometheus-adapter's chart, which give the autoscaler its two metrics. Each router counts only its own.
rules:
  external:
    - seriesQuery: warmroute_queue_length{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: warmroute_in_flight{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
