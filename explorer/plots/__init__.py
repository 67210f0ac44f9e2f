"""Pure functions from the tables of studies to plotly figures."""
