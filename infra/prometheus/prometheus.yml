# `vlops serve` starts Prometheus with these settings, and adds the embedded Triton as a target.
# To be told of alerts, add an `alerting` section that names your Alertmanager.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files:
  - rules.yml
