"""Pure functions from traces, and the tables of studies, to plotly figures."""
