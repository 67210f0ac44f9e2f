"""The controls, as plain descriptions made from the session. static/controls.js draws them."""
