"""The widget and the dashboard. state/session.py holds the state; the rest serves or draws it."""
