# For --web.config.file, in the Prometheus exporter toolkit's format. It applies to every route.
# Relative paths start at this file's folder. Changes to it and to the certificates need no restart.
tls_server_config:
  cert_file: server.crt
  key_file: server.key
  # To admit only clients with a certificate from your CA:
  # client_auth_type: RequireAndVerifyClientCert
  # client_ca_file: clients-ca.crt

# Make each hash with: htpasswd -nBC 10 prometheus
# basic_auth_users:
#   prometheus: $2y$10$...
