"""The server, and the files that come and go: models, downloads and exports."""
