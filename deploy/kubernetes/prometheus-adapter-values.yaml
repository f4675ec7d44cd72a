# Values for prometheus-adapter's Helm chart, which hands the routers' decision to the autoscalers.
rules:
  external:
    - seriesQuery: kvbaton_wanted_groups
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every router says the same, and an autoscaler would add them up.
      metricsQuery: max by (role) (<<.Series>>{<<.LabelMatchers>>})
