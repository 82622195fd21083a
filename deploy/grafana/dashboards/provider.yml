apiVersion: 1

providers:
  - name: gradwire
    options: {path: /etc/grafana/provisioning/dashboards}
