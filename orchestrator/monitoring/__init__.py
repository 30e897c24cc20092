"""This package shows a running deployment as Prometheus metrics, as a status page and in a terminal."""
