# Not needed where Grafana already has a Prometheus data source.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    isDefault: true
    url: http://prometheus:9090
    jsonData:
      timeInterval: 5s # the scrape interval, from which Grafana works out the window of each rate
