"""The HTTP server, its routes, TLS and logins."""
