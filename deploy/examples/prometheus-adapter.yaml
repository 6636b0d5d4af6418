# Values for prometheus-adapter's chart, which give an autoscaler its metrics. Each router counts only its own requests.
rules:
  external:
    - seriesQuery: warmroute_queue_length{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: warmroute_in_flight{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: warmroute_model_open_requests{namespace!=""}
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: warmroute_cache_demand_ratio{namespace!=""}  # every router gives the whole fleet's
      resources: {overrides: {namespace: {resource: namespace}}}
      metricsQuery: max(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
