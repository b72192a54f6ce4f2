"""Telling people how a task or a run went: callbacks, notifiers, e-mail and deadline alerts."""
