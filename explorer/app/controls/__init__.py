"""The ipywidgets above the screen."""
