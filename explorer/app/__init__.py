"""The widget and the dashboard. `session.py` holds the state; everything else serves or draws it."""
