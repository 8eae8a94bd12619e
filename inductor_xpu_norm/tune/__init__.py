"""Fit the plugin to the card that it is installed on."""
