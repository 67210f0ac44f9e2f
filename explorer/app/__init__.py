"""The widget and the dashboard. `session.py` holds the state; the rest serves or draws it."""
