# Values for prometheus-adapter's Helm chart, which exposes the routers' wanted pool sizes to the HPAs.
rules:
  external:
    - seriesQuery: kvbaton_wanted_groups
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every router reports the same value, and without max an HPA would add them up.
      metricsQuery: max by (role) (<<.Series>>{<<.LabelMatchers>>})
