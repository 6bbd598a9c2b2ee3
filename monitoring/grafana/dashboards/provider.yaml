apiVersion: 1
providers:
  - name: graft
    options:
      path: /etc/grafana/provisioning/dashboards
